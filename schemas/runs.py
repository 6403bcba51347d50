"""The records in a run's output folder."""

from collections.abc import Mapping

from shardplan.schemas.base import Frozen, Natural, Versioned


class Progress(Frozen):
    """How far a run has come. The learning rate and the random state follow from the step."""

    step: Natural = 0
    examples: Natural = 0
    """The examples consumed by all ranks together, which is the position in the data."""


class Plateau(Frozen):
    """What `train.patience` is held against. Only the evaluations of `eval_every` count."""

    eval_data: str
    """The digest of what the losses were taken on."""
    lowest_loss: float | None = None
    evaluations: Natural = 0
    """Those since the lowest loss."""


class Results(Frozen):
    """What a run had measured by a step. A loop of the user's own records none of it."""

    step: Natural = 0
    has_learnt: bool = True
    """Whether some step had a rate above 0 and a gradient."""
    has_spiked: bool = False
    """The loss has blown up, and not yet come back."""
    first_loss: float | None = None
    loss: float | None = None
    eval_loss: float | None = None
    """None unless the step itself was evaluated."""
    eval_data: str | None = None
    """The digest of what `eval_loss` was taken on. Losses on other data are not compared with it."""
    plateau: Plateau | None = None


class BaseWeights(Frozen):
    """Identifies the weights of a model in a folder. Those of a hub model are pinned by its commit."""

    digest: str
    """Of the tensors' names and values, however they are spread over files."""
    stamp: str
    """Of the files' names, sizes and times, which `check` can compare without reading a tensor."""


class CheckpointRecord(Versioned):
    """checkpoint.json, which is written last and lists the files that make the checkpoint complete."""

    job_id: str
    progress: Progress
    file_sizes: Mapping[str, int]
    checksums: Mapping[str, str] = {}
    """Format 1 has none, and no `base_weights`."""
    base_weights: BaseWeights | None = None
    results: Results | None = None
    checksum: str | None = None
    """Of the other fields."""


class DataUse(Frozen):
    """What the data turned out to need of the tokenizer, and so what an export must hold."""

    labelled_ids: tuple[int, ...] = ()
    has_instructions: bool = False


class RunRecord(Versioned):
    """job.json, which says which job an output folder belongs to."""

    job_id: str
    settings: Mapping[str, str]
    """The settings that the id hashes, by spec key, so that an error can say which one changed."""
    outside_job_id: Mapping[str, str] = {}
    """Other settings that a resumed run must keep. Format 1 did not record them."""
    tokens: str | None = None
    """The digest of the tokenised data, once it is known."""
    encoding: int = 1
    """The revision of the rules by which rows became tokens."""
    data_use: DataUse = DataUse()


class PreparedData(Versioned):
    """Describes a file of examples that are ready for training."""

    file_name: str
    digest: str
    """A hash of the examples, so that saving the same rows in another file format does not make another job."""
    examples: int
    truncated: int
    unlabelled: int
    """Examples with no label, which are left out."""
    checksum: str | None = None
    rows: int = 0
    instructions: int = 0
    """The rows that are in Alpaca's form."""
    tokens: int = 0
    labels: int = 0
    split: int = 0
    dropped: int = 0
    """Like `truncated` and `split`, it counts examples that were longer than `max_length`."""
    truncated_tokens: int = 0
    dropped_tokens: int = 0
    duplicates: int = 0
    """Examples that repeat an earlier one, which `data.deduplicate` leaves out."""
    labelled_ids: tuple[int, ...] = ()
    """The stop tokens and untrained tokens among the labels."""
