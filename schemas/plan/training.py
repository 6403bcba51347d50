"""The data and the training settings of a plan, with every default filled in."""

from typing import Annotated

from shardplan.schemas.base import Count, Frozen, Natural, Positive, Unhashed
from shardplan.schemas.optimizers import Optimizer
from shardplan.schemas.spec.data import Columns, Evaluation, Overflow
from shardplan.schemas.spec.train import Clip, Schedule


class PlannedData(Frozen):
    path: str
    subset: str | None
    split: str | None
    columns: Columns
    eval: Annotated[Evaluation | None, Unhashed.RESUMABLE]
    """Only its `fraction`, which takes rows out of training, is in the job id."""
    shuffle: bool
    overflow: Overflow | None = None
    """None: plain text is split, and other rows are truncated unless `refuses_truncation`."""
    refuses_truncation: Annotated[bool, Unhashed.GUARD] = False
    """The spec sets neither max_length nor overflow, so nothing says that tokens may be lost."""


class Steps(Frozen):
    steps: Count


class Epochs(Frozen):
    epochs: Positive


class PlannedRouterLoss(Frozen):
    coefficient: float
    top_k: Count
    batch_size: Count


class Training(Frozen):
    """A run's hyperparameters, and when it saves and reports. None of it depends on the layout."""

    max_length: Count
    """In tokens. For images, it is the latent positions of an example that the estimates assume."""
    batch_size: Count
    length: Annotated[Steps | Epochs, Unhashed.RESUMABLE]
    seed: Natural
    optimizer: Optimizer
    schedule: Schedule
    clip: Clip
    router_loss: PlannedRouterLoss | None
    checkpoint_every: Annotated[Count | None, Unhashed.RESUMABLE]
    keep_checkpoints: Annotated[Count, Unhashed.RESUMABLE]
    eval_every: Annotated[Count | None, Unhashed.RESUMABLE]
    tensorboard: Annotated[bool, Unhashed.RESUMABLE]

    @property
    def learning_rate(self) -> float:
        assert self.optimizer.lr is not None  # the compiler fills it in
        return self.optimizer.lr
