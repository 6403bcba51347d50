"""`shardplan mappings`"""

import re
from dataclasses import replace
from enum import StrEnum
from typing import Annotated

import typer

from shardplan.cli import serving_options as shared
from shardplan.cli.output import Format, FormatOption, report


class CacheType(StrEnum):
    BF16 = "bf16"
    FP8 = "fp8"


def _span(written: str) -> range:
    """The numbers that `8`, `1-16` or `1..16` stands for. Empty for any other text."""
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:(?:-|\.\.)\s*([0-9]{1,9})\s*)?", written)
    if found is None:
        return range(0)
    first, last = found.groups()
    return range(int(first), int(last or first) + 1)


def _counts(written: str, most: int) -> list[int]:
    counts: set[int] = set()
    for span in map(_span, written.split(",")):
        if not span or span[0] < 1 or span[-1] > most:
            message = f"should be counts from 1 to {most}, as in 8, 1-16 or 2,4,8"
            raise typer.BadParameter(message, param_hint="--gpus")
        counts.update(span)
    return sorted(counts)


def mappings(
    model: shared.ModelArgument,
    gpus: Annotated[str, typer.Option(help="A count, a range or a list: 8, 1-16 or 2,4,8.")] = "1,2,4,8",
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, help="Also list pipeline and TP x DP mappings across nodes of this size.")
    ] = None,
    mapping: Annotated[
        list[str] | None, typer.Option(help="Judge this mapping, as in TP=8,PP=2, in place of --gpus. Repeatable.")
    ] = None,
    engine: shared.EngineOption = None,
    engine_version: shared.VersionOption = None,
    engine_args: shared.EngineArgsOption = "",
    device: shared.DeviceOption = None,
    memory_gib: shared.MemoryOption = None,
    context: Annotated[int | None, typer.Option(min=1, max=2**31, help="Tokens in one request.")] = None,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=2**31, help="How many such requests run at once.")
    ] = None,
    cache_dtype: Annotated[CacheType, typer.Option(help="The KV cache's type.")] = CacheType.BF16,
    kv_replication: shared.ReplicationOption = True,
    revision: shared.RevisionOption = None,
    base_model: shared.BaseModelOption = None,
    output_format: FormatOption = Format.TEXT,
) -> None:
    """List the ways to serve a model on some GPUs, each valid or rejected. Without --engine, on all engines."""
    from shardplan.compiler.serving.needs import USUAL_NODE, node_size_of
    from shardplan.compiler.serving.verdicts import judge, judge_all, model_warnings, smallest
    from shardplan.schemas.serving import MAX_GPUS
    from shardplan.serving import listing
    from shardplan.serving.exports import load_served
    from shardplan.serving.request import require_servable

    counts = _counts(gpus, MAX_GPUS)
    chosen = [shared.mapping_from(label) for label in mapping or ()]
    needs = shared.needs_from(engine, engine_args, device, memory_gib, kv_replication)
    if engine_version is not None and needs.engine is None:
        raise typer.BadParameter("needs --engine", param_hint="--engine-version")
    release = shared.version_from(engine_version)
    if context is not None and needs.memory_bytes is None:
        raise typer.BadParameter("needs a GPU: add --device or --memory-gib", param_hint="--context")
    if concurrency is not None and context is None:
        raise typer.BadParameter("needs --context", param_hint="--concurrency")
    served = load_served(model, revision, base_model)
    shape = served.shape
    needs = replace(
        needs,
        engine=needs.engine and needs.engine.at(release),
        cache_dtype=cache_dtype.value,
        context=context,
        concurrency=concurrency or 1,
        gpus_per_node=gpus_per_node or node_size_of(needs.device),
        adapter=served.adapter.settings if served.adapter else None,
    )
    report(require_servable(shape, needs))
    knows_memory = needs.memory_bytes is not None and not shape.unknown
    verdicts = [judge(shape, each, needs) for each in chosen] or judge_all(shape, counts, needs)
    fewest = smallest(shape, needs) if knows_memory else ()
    if output_format is Format.JSON:
        print(listing.as_json(verdicts, fewest))
        return
    general = tuple(model_warnings(shape, needs))
    print(listing.as_text(verdicts, general))
    if knows_memory:
        print(f"\n{listing.describe_smallest(fewest, needs)}")
    if any(verdict.capacity and verdict.capacity.prefill_rate is not None for verdict in verdicts):
        print(listing.describe_rates(shape, needs))
    most = max(counts[-1], fewest[0].mapping.devices if fewest else 0)
    if needs.gpus_per_node is None and not chosen and most > USUAL_NODE:
        print("With --gpus-per-node, pipeline and TP x DP mappings across nodes are listed too.")
    report(general)
