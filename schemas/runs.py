"""The records in a run's output folder."""

from collections.abc import Mapping

from shardplan.schemas.base import Frozen, Natural


class Progress(Frozen):
    """How far a run has come. The learning rate and the random state follow from the step."""

    step: Natural = 0
    examples: Natural = 0
    """Taken by all ranks together: the one data cursor."""


class CheckpointRecord(Frozen):
    format_version: int
    job_id: str
    progress: Progress
    file_sizes: Mapping[str, int]


class RunRecord(Frozen):
    job_id: str
    settings: Mapping[str, str]
    """What the id stands for, by place in the spec, so that a refusal can name the difference."""
    tokens: str | None = None
    """The digest of the tokenised data, once it is known."""


class PreparedData(Frozen):
    """A file of tokenised examples."""

    file_name: str
    digest: str
    """Of the tokens, so that saving the same rows in another way does not make another job."""
    examples: int
    cut: int
    unlabelled: int
