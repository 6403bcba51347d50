"""Serving: the mappings, the spec's section, and what the compiler finds."""

import re
import shlex
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from shardplan.schemas.base import Count, Frozen, Natural
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.serving.versions import VersionText

MAX_GPUS = 1024

Phase = Literal["prefill", "decode"]
CacheDType = Literal["bf16", "fp8"]


class _Mapping(Frozen):
    strategy: str
    devices: Annotated[Count, Field(le=MAX_GPUS)]
    """All the GPUs of one worker."""
    data_groups: Count = 1
    """The DP of a label such as TP=4,DP=2. DEP leaves it at 1."""
    stages: Count = 1
    """The pipeline-parallel size."""

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.devices % (self.data_groups * self.stages) or (self.strategy == "DEP" and self.data_groups > 1):
            raise ValueError("should share its GPUs equally among its groups and stages")
        return self

    @property
    def label(self) -> str:
        sizes = ((self.strategy, self.stage_devices // self.data_groups), ("DP", self.data_groups), ("PP", self.stages))
        return ",".join(f"{name}={size}" for name, size in sizes if size > 1 or name == self.strategy)

    @property
    def stage_devices(self) -> int:
        return self.devices // self.stages

    @property
    def attention_dp_size(self) -> int:
        """The attention data-parallel size: how many groups of GPUs run attention, each for its own requests."""
        return self.stage_devices if self.strategy == "DEP" else self.data_groups

    @property
    def tensor_size(self) -> int:
        """The tensor-parallel size: how many GPUs the attention heads are sharded across."""
        return self.stage_devices // self.attention_dp_size

    @property
    def expert_split(self) -> int:
        """The expert-parallel size: how many groups the experts are divided into."""
        return 1 if self.strategy == "TP" else self.stage_devices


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
_LABEL = re.compile(r"(TP|TEP|DEP)=?([0-9]{1,9})((?:[,X]?[DP]P=?[0-9]{1,9}){0,2})")


def mapping_of(tensor: int, data: int, stages: int, spreads_experts: bool) -> ParallelMapping | None:
    """The mapping with these sizes. None if one is 0, or if they take too many GPUs."""
    devices = tensor * data * stages
    if not 1 <= devices <= MAX_GPUS:
        return None
    if spreads_experts and tensor == 1 and data > 1:
        return DEP(devices=devices, stages=stages)
    return (TEP if spreads_experts else TP)(devices=devices, data_groups=data, stages=stages)


def _labelled(text: str) -> ParallelMapping | None:
    if (found := _LABEL.fullmatch(re.sub(r"\s*([=,A-Z])\s*", r"\1", text.upper()).strip())) is None:
        return None
    strategy, size = found[1], int(found[2])
    written = re.findall(r"([DP]P)=?([0-9]+)", found[3])
    sizes = {name: int(value) for name, value in written}
    if len(sizes) < len(written) or (strategy == "DEP" and "DP" in sizes):
        return None
    mapping = mapping_of(size, sizes.get("DP", 1), sizes.get("PP", 1), strategy != "TP")
    return DEP(devices=mapping.devices, stages=mapping.stages) if mapping and strategy == "DEP" else mapping


def parse_mapping(label: object) -> ParallelMapping:
    mapping = label if isinstance(label, ParallelMapping) else _labelled(str(label)[:200])
    if mapping is None:
        raise ValueError(f"should be TP, TEP or DEP and 1 to {MAX_GPUS} GPUs, as in TEP=8, TP=8,PP=2 or TEP=4,DP=2")
    return mapping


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
    engine_version: VersionText | None = None
    """The engine's release, such as "0.31". Default: the newest that the rules know."""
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
        if self.engine_version and self.engine is None:
            raise ValueError("should name the engine that engine_version is for")
        if self.concurrency > 1 and self.context is None:
            raise ValueError("should give the context that concurrency counts")
        return self


class Capacity(Frozen):
    """What a mapping needs and has room for. The byte counts are for one GPU, the one that needs the most."""

    weight_bytes: Natural
    cache_bytes_per_token: Natural
    cache_bytes_per_request: Natural
    """The most that the engine reserves for sliding windows and recurrent state, which do not grow with a request."""
    tokens: Natural | None
    """How many tokens the KV caches of all GPUs hold. None without a device, or if memory does not grow with tokens."""
    requests: Natural | None
    """How many requests of the given context fit at once."""
    adapter_bytes: Natural = 0
    """The slots that the engine keeps for LoRA adapters, beside the weights."""
    prefill_rate: Natural | None = None
    """An upper bound on the prompt tokens a second of the whole mapping. None if the GPU's rates are not known."""
    decode_rate: Natural | None = None
    """The same for generated tokens, at the given concurrency."""


class Verdict(Frozen):
    mapping: Labelled
    capacity: Capacity | None
    """None if the mapping breaks a rule of shape, or a size is unknown."""
    diagnostics: Diagnostics

    @property
    def valid(self) -> bool:
        return all(found.severity != "error" for found in self.diagnostics)
