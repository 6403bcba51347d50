"""The spec's `data` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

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
    """The class or number that mlp_head learns."""


class Evaluation(Frozen):
    path: Text | None = None
    """Other data, with the same columns."""
    split: Text | None = None
    """A split of the dataset at `path`, or without `path` of the training dataset."""
    fraction: Annotated[Positive, Field(lt=1)] | None = None
    """The share of the rows that is held out from training."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.fraction is None) == (self.path is None and self.split is None):
            raise ValueError("should have a path or split, or else a fraction")
        return self


class Data(Frozen):
    path: Text
    """A JSONL, JSON, CSV, TSV or Parquet file, a dataset's folder, or hf://datasets/OWNER/NAME."""
    subset: Text | None = None
    """The subset to use, for a dataset that has several."""
    split: Text | None = None
    """The dataset's split to train on. Default: train."""
    columns: Columns = Columns()
    eval: Evaluation | None = None
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens in an example. Default: 2048, or the model's limit if that is lower."""
    overflow: Overflow | None = None
    """What becomes of a longer example. Default: `text` is split; others are truncated if max_length is set."""
    resolution: Annotated[Count, Field(multiple_of=8, le=8192)] | None = None
    """For sdlora, the side of each image in pixels. Default: what the UNet was made for."""
    shuffle: bool = True
