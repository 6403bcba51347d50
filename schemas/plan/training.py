"""The data and the training settings of a plan, with every default filled in."""

from shardplan.schemas.base import Count, Frozen, Natural, Positive
from shardplan.schemas.optimizers import Optimizer
from shardplan.schemas.spec.data import Columns, Evaluation
from shardplan.schemas.spec.train import Clip, Schedule


class PlannedData(Frozen):
    path: str
    subset: str | None
    split: str | None
    columns: Columns
    eval: Evaluation | None
    shuffle: bool


class Steps(Frozen):
    steps: Count


class Epochs(Frozen):
    epochs: Positive


class PlannedRouterLoss(Frozen):
    coefficient: float
    top_k: Count
    batch_size: Count


class Training(Frozen):
    """The maths of a run, and when it saves and reports. None of it depends on the layout."""

    max_length: Count
    batch_size: Count
    length: Steps | Epochs
    seed: Natural
    optimizer: Optimizer
    schedule: Schedule
    clip: Clip
    router_loss: PlannedRouterLoss | None
    checkpoint_every: Count | None
    keep_checkpoints: Count
    eval_every: Count | None
    tensorboard: bool


# What may change between one start of a job and the next.
RESUMABLE_SETTINGS = {"length", "checkpoint_every", "keep_checkpoints", "eval_every", "tensorboard"}
