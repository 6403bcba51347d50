"""The spec's `data` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from shardplan.schemas.base import Count, Frozen, Positive, Text

HUB_PREFIX = "hf://"
Overflow = Literal["split", "truncate", "drop"]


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


class Evaluation(Frozen):
    path: Text | None = None
    """Other data. A training folder that contains it leaves it out."""
    split: Text | None = None
    """A split or slice of the data at `path`, or without `path` of the training data."""
    columns: Columns | None = None
    """Default: those of the training data."""
    fraction: Annotated[Positive, Field(lt=1)] | None = None
    """The share of the rows that is held out from training."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.fraction is None) == (self.path is None and self.split is None):
            raise ValueError("should have a path or split, or else a fraction")
        if self.fraction and self.columns:
            raise ValueError("should have no columns with a fraction, which is taken from the training data")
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
