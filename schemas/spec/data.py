"""The spec's `data` section."""

from string import Formatter
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from shardplan.schemas.base import Count, Frozen, NamedValues, Positive, Text

HUB_PREFIX = "hf://"
Overflow = Literal["split", "truncate", "drop"]
TrainOn = Literal["answers", "last_answer", "all", "all_but_prompts"]


class HubDataset(NamedTuple):
    name: str
    inside: str
    """A file, a pattern of files, or a folder that ends with a slash. Empty for the whole dataset."""
    revision: str

    @classmethod
    def at(cls, location: str) -> "HubDataset":
        """`location` is OWNER/NAME[/PATH][@REVISION]."""
        path, _, revision = location.partition("@")
        parts = path.split("/", 2)
        return cls("/".join(parts[:2]), "".join(parts[2:]), revision)


def _has_plain_placeholders(text: str) -> str:
    try:
        is_plain = all(name != "" and not (style or cast) for _, name, style, cast in Formatter().parse(text))
    except ValueError:
        is_plain = False
    if not is_plain:
        raise ValueError("should have only a column's name in each pair of braces, and any other brace doubled")
    return text


_Pattern = Annotated[Text, AfterValidator(_has_plain_placeholders)]
_Patterns = Annotated[
    tuple[_Pattern, ...],
    Field(min_length=1),
    BeforeValidator(
        lambda value: (value,) if isinstance(value, str) else value, json_schema_input_type=str | list[str]
    ),
]


class RowFormat(Frozen):
    """Texts with {COLUMN} placeholders. Of several, a row takes the first with no empty column, or else the last."""

    prompt: _Patterns
    completion: _Patterns | None = None
    chosen: _Patterns | None = None
    rejected: _Patterns | None = None

    @model_validator(mode="after")
    def _has_answers(self) -> Self:
        if (self.chosen is None) != (self.rejected is None) or (self.completion is None) == (self.chosen is None):
            raise ValueError("should have completion, or else chosen and rejected")
        return self


def _has_role_names(roles: tuple[tuple[str, object], ...]) -> tuple[tuple[str, object], ...]:
    if not all(isinstance(role, str) for _, role in roles):
        raise ValueError("should map each of the data's roles to one name, as in {customer: user}")
    return roles


class Columns(Frozen):
    """What the data calls each column, where that is not shardplan's name for it."""

    text: Text | None = None
    prompt: Text | None = None
    completion: Text | None = None
    messages: Text | None = None
    input_ids: Text | None = None
    labels: Text | None = None
    label: Text | None = None
    """The class or number that mlp_head learns, or for kto whether the completion is a good one."""
    chosen: Text | None = None
    rejected: Text | None = None
    instruction: Text | None = None
    """A prompt that is the user's turn of a conversation, as in an Alpaca row."""
    input: Text | None = None
    """What follows the instruction, on the next line."""
    output: Text | None = None
    """The answer to the instruction."""
    system: Text | None = None
    history: Text | None = None
    tools: Text | None = None
    others: Literal["read", "ignore"] = "read"
    """ignore: a row has only the columns that are named here."""
    format: RowFormat | None = None
    """Builds a prompt and its answers as plain text, from any of the row's columns."""
    role_key: Text | None = None
    """The key of a message's role, if it is not role or from."""
    content_key: Text | None = None
    """The key of a message's text, if it is not content or value."""
    roles: Annotated[NamedValues, AfterValidator(_has_role_names)] = ()
    """From the data's names for roles to system, user, assistant or tool."""

    @property
    def mapped(self) -> dict[str, str]:
        """From shardplan's name for each column that is named here to the data's."""
        return {ours: theirs for ours in COLUMN_NAMES if (theirs := getattr(self, ours))}

    @model_validator(mode="after")
    def _has_format_or_names(self) -> Self:
        if self.format and (self.mapped.keys() - {"label"} or self.role_key or self.content_key or self.roles):
            raise ValueError("should name no column but label beside format, whose placeholders name the columns")
        if self.others == "ignore" and not (self.mapped or self.format):
            raise ValueError("should name a column to take others: ignore")
        return self


COLUMN_NAMES = tuple(
    name for name in Columns.model_fields if name not in ("others", "format", "role_key", "content_key", "roles")
)


class Evaluation(Frozen):
    path: Text | None = None
    """Other data. A training folder that contains it leaves it out."""
    split: Text | None = None
    """A split or slice of the data at `path`, or without `path` of the training data."""
    columns: Columns | None = None
    """Default: those of the training data."""
    fraction: Annotated[Positive, Field(lt=1)] | None = None
    """The share of the rows that is held out from training."""
    rows: Count | None = None
    """The number of rows that are held out from training, over all sources."""

    @property
    def is_held_out(self) -> bool:
        return self.fraction is not None or self.rows is not None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.fraction and self.rows:
            raise ValueError("should have fraction or rows, not both")
        if self.is_held_out != (self.path is None and self.split is None):
            raise ValueError("should have a path or split, or else a fraction or a number of rows")
        if self.is_held_out and self.columns:
            raise ValueError("should have no columns with fraction or rows, which are taken from the training data")
        return self


class RowSource(Frozen):
    """One entry of `data.sources`."""

    path: Text
    weight: Positive | None = None
    """Its share of the examples. If any source has a weight, the default is 1; if none has, they are joined."""
    subset: Text | None = None
    split: Text | None = None
    columns: Columns | None = None
    """Default: `data.columns`."""
    limit: Count | None = None


class Data(Frozen):
    sources: tuple[RowSource, ...] | None = None
    """Several sources, in place of `path`."""
    path: Annotated[Text | None, Field(validate_default=True)] = None
    """A JSONL, JSON, CSV, TSV, Parquet, Arrow or text file, a folder, or hf://datasets/OWNER/NAME."""
    subset: Text | None = None
    """The subset to use, for a dataset that has several."""
    split: Text | None = None
    """The split to train on, or a slice of it such as train[:20%]. Default: train."""
    limit: Count | None = None
    """Use only this many rows, from the start of the split or slice."""
    columns: Columns = Columns()
    ignore_columns: tuple[Text, ...] = ()
    """Columns that are removed from every row as it is read."""
    system_prompt: Text | None = None
    """For the conversations that have none."""
    drop_system: bool = False
    """Remove the system prompt that a conversation starts with."""
    train_on: TrainOn = "answers"
    """The labelled tokens: every answer, only a conversation's last, all, or all but those of a `prompt` column."""
    min_length: Count | None = None
    """Examples with fewer tokens are dropped."""
    deduplicate: bool = False
    """Of the training examples with the same tokens and labels, only the first is kept."""
    eval: Evaluation | None = None
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens in an example. Default: 2048, or the model's limit if that is lower."""
    overflow: Overflow | None = None
    """What becomes of a longer example. Default: `text` is split; others are truncated if max_length is set."""
    resolution: Annotated[Count, Field(multiple_of=8, le=8192)] | None = None
    """For sdlora, the side of each image in pixels. Default: what the UNet was made for."""
    shuffle: bool = True

    @field_validator("path")
    @classmethod
    def _is_given_without_sources(cls, path: str | None, info: ValidationInfo) -> str | None:
        # Sources that are wrong are absent from `info.data`, and have an error of their own.
        if path is None and info.data.get("sources", ()) is None:
            raise PydanticKnownError("missing")
        return path

    @model_validator(mode="after")
    def _has_path_or_sources(self) -> Self:
        if self.sources is None:
            return self
        if not self.sources:
            raise ValueError("should have at least one entry in sources")
        if self.path:
            raise ValueError("should have path or sources, not both")
        for key in ("subset", "split", "limit"):
            if getattr(self, key):
                raise ValueError(f"should have {key} in each of its sources, not beside them")
        if self.eval and self.eval.split and not self.eval.path and len({each.path for each in self.sources}) > 1:
            raise ValueError("should have eval.path, to say which of its sources eval.split belongs to")
        return self
