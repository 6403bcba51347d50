"""What one GPU of each pipeline stage holds, and what the whole mapping then has room for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.kv_cache import KVCache, kv_cache_of
from shardplan.compiler.serving.matrices import LocalMatrices, local_matrices
from shardplan.compiler.serving.memory_settings import MemorySettings
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.shape_rules import Case
from shardplan.compiler.serving.stages import ServingStage, stages_of
from shardplan.compiler.serving.weights import adapter_bytes, weight_bytes
from shardplan.schemas.serving import Capacity

# The largest number that a `Capacity` can record. Only absurd inputs, such as 10**17 redundant experts, exceed it.
_MAX_RECORDED = 2**63 - 1


@dataclass(frozen=True)
class GpuFootprint:
    """One GPU of one stage, under one engine."""

    engine: Engine
    settings: MemorySettings
    stage: ServingStage
    matrices: tuple[LocalMatrices, ...]
    weight_bytes: int
    adapter_bytes: int
    cache: KVCache

    @property
    def loaded_bytes(self) -> int:
        return self.weight_bytes + self.adapter_bytes

    def room(self, gpu_bytes: int) -> int:
        """For the KV cache."""
        return self.settings.cache_room(gpu_bytes, self.loaded_bytes)


def _held_matrices(case: Case, stage: ServingStage) -> Iterator[LocalMatrices]:
    """With those that the engine builds in this stage and does not use there."""
    repeated = case.rules.in_every_stage
    shards = case.shards if stage.is_first or "tower" in repeated else replace(case.shards, tower=0)
    ends = replace(
        stage, is_first=stage.is_first or "embedding" in repeated, is_last=stage.is_last or "head" in repeated
    )
    return local_matrices(case.shape, shards, ends)


def footprints_of(engine: Engine, case: Case, settings: MemorySettings, needs: Needs) -> Iterator[GpuFootprint]:
    shape, rules = case.shape, case.rules
    asked = "fp8" if shape.has_fp8_cache else needs.cache_dtype
    dtype = settings.cache_dtype or rules.cache.dtype or asked
    for stage in stages_of(shape, case.mapping.stages, rules.spares_last_stage):
        local = tuple(local_matrices(shape, case.shards, stage))
        weights = weight_bytes(_held_matrices(case, stage), settings.quantization, rules.router_bits)
        yield GpuFootprint(
            engine=engine,
            settings=settings,
            stage=stage,
            matrices=local,
            weight_bytes=max(0, weights - settings.offloaded_bytes),
            adapter_bytes=adapter_bytes(local, rules.adapter_slots, case.mapping.tensor_size),
            cache=kv_cache_of(shape, case.shards.attention, dtype, rules.cache, stage),
        )


def capacity_of(gpus: Sequence[GpuFootprint], ranks: int, needs: Needs) -> Capacity:
    """Each of the `ranks` attention ranks has a KV cache of its own, and a request needs room in every stage."""

    def most(sizes: Iterator[int]) -> int:
        return min(max(sizes), _MAX_RECORDED)

    def fewest(counts: list[int]) -> int | None:
        return min(ranks * min(counts), _MAX_RECORDED) if counts else None

    rooms = [(gpu.cache, gpu.room(needs.memory_bytes)) for gpu in gpus] if needs.memory_bytes is not None else []
    context = needs.context
    fullest = max(gpus, key=lambda gpu: gpu.cache.request_bytes(gpu.settings.context or 1))
    return Capacity(
        weight_bytes=most(gpu.weight_bytes for gpu in gpus),
        adapter_bytes=most(gpu.adapter_bytes for gpu in gpus),
        cache_bytes_per_token=min(fullest.cache.per_token, _MAX_RECORDED),
        cache_bytes_per_request=min(fullest.cache.per_request(fullest.settings.context), _MAX_RECORDED),
        tokens=fewest([room // cache.per_token for cache, room in rooms if cache.per_token]),
        requests=fewest([cache.requests_in(room, context) for cache, room in rooms] if context else []),
    )


def with_rates(capacity: Capacity, rates: Sequence[tuple[int, int]]) -> Capacity:
    """With the lowest prefill rate and the lowest decode rate, if there are any."""
    if not rates:
        return capacity
    prefill, decode = (min(*each, _MAX_RECORDED) for each in zip(*rates, strict=True))
    return Capacity(**capacity.fields_except("prefill_rate", "decode_rate"), prefill_rate=prefill, decode_rate=decode)
