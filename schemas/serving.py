"""Serving: the mappings, the spec's section, and what the compiler finds."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from shardplan.schemas.base import Count, Frozen, Natural
from shardplan.schemas.diagnostic import Diagnostics

MAX_GPUS = 1024

Phase = Literal["prefill", "decode"]
CacheDType = Literal["bf16", "fp8"]


class _Mapping(Frozen):
    strategy: str
    devices: Annotated[Count, Field(le=MAX_GPUS)]

    @property
    def label(self) -> str:
        return f"{self.strategy}={self.devices}"

    @property
    def attention_dp_size(self) -> int:
        """Groups of GPUs that each run attention for their own requests."""
        return self.devices if self.strategy == "DEP" else 1

    @property
    def tensor_size(self) -> int:
        """Pieces that the attention heads are cut into."""
        return self.devices // self.attention_dp_size

    @property
    def expert_split(self) -> int:
        """Pieces that the set of experts is cut into."""
        return 1 if self.strategy == "TP" else self.devices


class TP(_Mapping):
    """Every layer is cut across the GPUs, each expert included."""

    strategy: Literal["TP"] = "TP"


class TEP(_Mapping):
    """Attention is cut across the GPUs, and each GPU holds some whole experts."""

    strategy: Literal["TEP"] = "TEP"


class DEP(_Mapping):
    """Each GPU runs whole attention for its own requests, and holds some whole experts."""

    strategy: Literal["DEP"] = "DEP"


ParallelMapping = TP | TEP | DEP
_STRATEGIES: dict[str, type[ParallelMapping]] = {"TP": TP, "TEP": TEP, "DEP": DEP}


def parse_mapping(label: object) -> ParallelMapping:
    if isinstance(label, ParallelMapping):
        return label
    found = re.fullmatch(r"\s*(TP|TEP|DEP)\s*=?\s*([0-9]{1,9})\s*", str(label).upper())
    if found is None or not 1 <= int(found[2]) <= MAX_GPUS:
        raise ValueError(f"should be TP, TEP or DEP and 1 to {MAX_GPUS} GPUs, as in TEP=8")
    return _STRATEGIES[found[1]](devices=int(found[2]))


Labelled = Annotated[
    ParallelMapping,
    BeforeValidator(parse_mapping, json_schema_input_type=str),
    PlainSerializer(lambda mapping: mapping.label, return_type=str),
]


class Capacity(Frozen):
    """Bytes are those of the fullest GPU."""

    weight_bytes: Natural
    cache_bytes_per_token: Natural
    cache_bytes_per_request: Natural
    """Sliding windows and recurrent state, which do not grow with a long request."""
    tokens: Natural | None
    """What the caches of all the GPUs hold together. None without a device, or if no cache grows."""
    requests: Natural | None
    """How many requests of the given context fit at once."""


class Verdict(Frozen):
    mapping: Labelled
    capacity: Capacity | None
    """None if the mapping breaks a rule of shape, or a size is unknown."""
    diagnostics: Diagnostics

    @property
    def valid(self) -> bool:
        return all(found.severity != "error" for found in self.diagnostics)
