"""Serving: the mappings, the spec's section, and what the compiler finds."""

import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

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
        """The attention data-parallel size: how many groups of GPUs run attention, each for its own requests."""
        return self.devices if self.strategy == "DEP" else 1

    @property
    def tensor_size(self) -> int:
        """The tensor-parallel size: how many GPUs the attention heads are sharded across."""
        return self.devices // self.attention_dp_size

    @property
    def expert_split(self) -> int:
        """The expert-parallel size: how many groups the experts are divided into."""
        return 1 if self.strategy == "TP" else self.devices


class TP(_Mapping):
    """Tensor parallelism: every layer is sharded across the GPUs, each expert included."""

    strategy: Literal["TP"] = "TP"


class TEP(_Mapping):
    """Tensor and expert parallelism: attention is sharded across the GPUs, and each GPU has some whole experts."""

    strategy: Literal["TEP"] = "TEP"


class DEP(_Mapping):
    """Data and expert parallelism: each GPU runs attention for its own requests, and has some whole experts."""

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


def _mapping_or_auto(label: object) -> ParallelMapping | Literal["auto"]:
    return "auto" if label == "auto" else parse_mapping(label)


Labelled = Annotated[
    ParallelMapping,
    PlainValidator(parse_mapping, json_schema_input_type=str),
    PlainSerializer(lambda mapping: mapping.label, return_type=str),
]
LabelledOrAuto = Annotated[
    ParallelMapping | Literal["auto"],
    PlainValidator(_mapping_or_auto, json_schema_input_type=str),
    PlainSerializer(lambda mapping: mapping if mapping == "auto" else mapping.label, return_type=str),
]


def _as_words(value: object) -> object:
    if isinstance(value, list):
        return [str(word) if isinstance(word, int | float) else word for word in value]
    return shlex.split(value) if isinstance(value, str) else value


class ServingNeeds(Frozen):
    """What mappings are judged against, in a spec and in its plan."""

    engine: str | None = None
    """vllm, sglang or trtllm. Default: a mapping must be valid on all of them."""
    engine_args: Annotated[
        tuple[str, ...], BeforeValidator(_as_words, json_schema_input_type=str | list[str | float])
    ] = ()
    """The engine's other arguments. Some change how it shards the model."""
    kv_replication: bool = True
    """Allow more GPUs than key/value heads."""
    cache_dtype: CacheDType = "bf16"
    context: Count | None = None
    """Tokens in one request that the KV cache must hold."""
    concurrency: Count = 1
    """How many such requests run at once while decoding."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.engine_args and self.engine is None:
            raise ValueError("should name the engine that engine_args are for")
        if self.concurrency > 1 and self.context is None:
            raise ValueError("should give the context that concurrency counts")
        return self


class Capacity(Frozen):
    """What a mapping needs and has room for. The byte counts are for one GPU, the one that needs the most."""

    weight_bytes: Natural
    cache_bytes_per_token: Natural
    cache_bytes_per_request: Natural
    """Sliding windows and recurrent state, which do not grow with a long request."""
    tokens: Natural | None
    """How many tokens the KV caches of all GPUs hold. None without a device, or if memory does not grow with tokens."""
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
