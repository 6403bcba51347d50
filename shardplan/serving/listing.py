"""Verdicts as text for people, and as JSON for programs."""

import json
from collections.abc import Iterator, Sequence

from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.roofline import timed_context
from shardplan.compiler.serving.verdicts import MOST_GPUS_SEARCHED, either_mapping
from shardplan.compiler.wording import gib
from shardplan.reports.diagnostics import printable
from shardplan.schemas.codes.serving import MEMORY_UNKNOWN
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.serving import Capacity, Verdict
from shardplan.schemas.serving.shape import ServingShape


def as_json(verdicts: Sequence[Verdict], smallest: Sequence[Verdict]) -> str:
    def entry(verdict: Verdict) -> dict[str, object]:
        mapping = verdict.mapping
        return {
            "label": mapping.label,
            "valid": verdict.valid,
            "gpus": mapping.devices,
            "tensor_size": mapping.tensor_size,
            "expert_split": mapping.expert_split,
            "attention_dp_size": mapping.attention_dp_size,
            "pipeline_size": mapping.stages,
            **verdict.model_dump(exclude={"mapping"}),
        }

    return json.dumps({"mappings": list(map(entry, verdicts)), "smallest": list(map(entry, smallest))}, indent=2)


def _capacity(capacity: Capacity) -> str:
    cache = f"KV cache {capacity.cache_bytes_per_token:,} B/token"
    if capacity.cache_bytes_per_request:
        cache += f" + {capacity.cache_bytes_per_request / 2**20:.1f} MiB/request"
    fits = ((capacity.tokens, "tokens"), (capacity.requests, "requests"))
    room = " or ".join(f"{count:,} {what}" for count, what in fits if count is not None)
    slots = f" + {capacity.adapter_bytes / 2**20:,.0f} MiB for adapters" if capacity.adapter_bytes else ""
    sizes = f"per GPU: weights {gib(capacity.weight_bytes)}{slots}, {cache}"
    return f"{sizes}; room for {room}" if room else sizes


def _outcome(verdict: Verdict) -> str:
    if verdict.valid:
        return "valid"
    return "unknown" if any(found.code == MEMORY_UNKNOWN.slug for found in verdict.diagnostics) else "rejected"


def _lines(verdict: Verdict, general: Diagnostics, width: int) -> Iterator[str]:
    capacity = _capacity(verdict.capacity) if verdict.capacity else ""
    yield f"{verdict.mapping.label:<{width}} {_outcome(verdict):<9}{capacity}".rstrip()
    if verdict.capacity and verdict.capacity.prefill_rate is not None:
        rates = f"prefill {verdict.capacity.prefill_rate:,} tokens/s, decode {verdict.capacity.decode_rate:,} tokens/s"
        yield f"{'':<{width + 10}}at most: {rates}"
    for found in verdict.diagnostics:
        if found not in general:
            yield printable(f"  {found.severity}[{found.code}]: {found.message}")
            if found.severity != "note":
                yield printable(f"    hint: {found.hint}")


def as_text(verdicts: Sequence[Verdict], general: Diagnostics) -> str:
    """Leaves out the diagnostics in `general`, which apply to every mapping and which the caller prints once."""
    width = max(8, *(len(verdict.mapping.label) for verdict in verdicts))
    return "\n".join(line for verdict in verdicts for line in _lines(verdict, general, width))


def describe_rates(shape: ServingShape, needs: Needs) -> str:
    load = f"{needs.concurrency} x {timed_context(shape, needs)} tokens"
    return f"Rates are upper bounds from the GPU's roofline, for {load}."


def describe_smallest(smallest: Sequence[Verdict], needs: Needs) -> str:
    if not smallest:
        return f"No mapping of up to {MOST_GPUS_SEARCHED} GPUs holds {needs.load}."
    return f"Fewest GPUs that hold {needs.load}: {smallest[0].mapping.devices}, as {either_mapping(smallest)}"
