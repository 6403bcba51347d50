"""The data and the training settings of a plan, with every default filled in."""

from typing import Annotated

from shardplan.schemas.base import Count, Frozen, Natural, Positive, Unhashed
from shardplan.schemas.optimizers import Optimizer
from shardplan.schemas.spec.data import Columns, Evaluation, Overflow, RowSource, TrainOn
from shardplan.schemas.spec.train import DEFAULT_TIMEOUT_SECONDS, Clip, Interval, Schedule


class PlannedData(Frozen):
    path: str | None
    """None if `sources` lists the data."""
    subset: str | None
    split: str | None
    columns: Columns
    eval: Annotated[Evaluation | None, Unhashed.RESUMABLE]
    """Only its `fraction` and `rows`, which take rows out of training, are in the job id."""
    shuffle: bool
    overflow: Overflow | None = None
    """None: plain text is split, and other rows are truncated unless `refuses_truncation`."""
    refuses_truncation: Annotated[bool, Unhashed.GUARD] = False
    """The spec sets neither max_length nor overflow, so nothing says that tokens may be lost."""
    sources: tuple[RowSource, ...] = ()
    limit: Count | None = None
    ignore_columns: tuple[str, ...] = ()
    system_prompt: str | None = None
    drop_system: bool = False
    train_on: TrainOn = "answers"
    min_length: Count | None = None
    deduplicate: bool = False

    @property
    def held_out(self) -> Evaluation | None:
        """`eval`, if its rows are taken out of the training data."""
        return self.eval if self.eval and self.eval.is_held_out else None

    @property
    def training_sources(self) -> tuple[RowSource, ...]:
        """The sources, whether the spec lists them or gives one `path`."""
        if self.path is None:
            return self.sources
        return (RowSource(path=self.path, subset=self.subset, split=self.split, limit=self.limit),)

    @property
    def weights(self) -> tuple[float, ...] | None:
        """The weight of each source. None if the sources are joined."""
        if len(self.sources) < 2 or not any(source.weight for source in self.sources):
            return None
        return tuple(source.weight or 1.0 for source in self.sources)


class Steps(Frozen):
    steps: Count


class Epochs(Frozen):
    epochs: Positive


class PlannedRouterLoss(Frozen):
    coefficient: float
    top_k: Count
    batch_size: Count | None
    """None: the whole of a step that is sized in tokens."""


class Training(Frozen):
    """A run's hyperparameters, and when it saves and reports. None of it depends on the layout."""

    max_length: Count
    """In tokens. For images, it is the latent positions of an example that the estimates assume."""
    sequences: Count = 1
    """How many sequences of up to `max_length` make one example. A pair has two, which always run together."""
    batch_size: Count | None
    """None if `batch_tokens` sizes the step."""
    batch_tokens: Count | None = None
    length: Annotated[Steps | Epochs, Unhashed.RESUMABLE]
    seed: Natural
    optimizer: Optimizer
    schedule: Schedule
    clip: Clip
    router_loss: PlannedRouterLoss | None
    checkpoint_every: Annotated[Interval | None, Unhashed.RESUMABLE]
    keep_checkpoints: Annotated[Count, Unhashed.RESUMABLE]
    eval_every: Annotated[Interval | None, Unhashed.RESUMABLE]
    tensorboard: Annotated[bool, Unhashed.RESUMABLE]
    wandb: Annotated[bool, Unhashed.RESUMABLE] = False
    mlflow: Annotated[bool, Unhashed.RESUMABLE] = False
    keep_best: Annotated[bool, Unhashed.RESUMABLE] = False
    background_checkpoints: Annotated[bool, Unhashed.RESUMABLE] = True
    timeout_seconds: Annotated[Count, Unhashed.RESUMABLE] = DEFAULT_TIMEOUT_SECONDS
    patience: Annotated[Count | None, Unhashed.RESUMABLE] = None

    @property
    def learning_rate(self) -> float:
        assert self.optimizer.lr is not None  # the compiler fills it in
        return self.optimizer.lr

    @property
    def unit(self) -> str:
        """What `batch_size` counts."""
        return "examples" if self.sequences == 1 else "pairs"

    @property
    def example_tokens(self) -> int:
        """The most tokens in an example."""
        return self.sequences * self.max_length

    @property
    def step_tokens(self) -> int:
        """The most tokens in a step, over all ranks."""
        if self.batch_size is not None:
            return self.batch_size * self.example_tokens
        assert self.batch_tokens is not None  # the compiler sets one of the two
        return self.batch_tokens

    def largest_share(self, shares: int) -> int:
        """The most tokens in one of a step's `shares`, if each example goes to the share that has the fewest.

        Before it takes its last example, a share has at most an even part of the other examples' tokens.
        """
        return (self.step_tokens - self.example_tokens) // shares + self.example_tokens
