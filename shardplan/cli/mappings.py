"""`shardplan mappings`"""

import re
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardplan.cli import serving_options as shared
from shardplan.cli.output import Format, FormatOption, report
from shardplan.schemas.diagnostic import ShardplanError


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
    engine: shared.EngineOption = None,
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
    output_format: FormatOption = Format.TEXT,
) -> None:
    """List the ways to serve a model on some GPUs, each valid or rejected. Without --engine, on all engines."""
    from shardplan.compiler.serving.verdicts import judge_all, model_warnings, smallest
    from shardplan.schemas.serving import MAX_GPUS
    from shardplan.serving import listing
    from shardplan.serving.shapes import load_shape

    counts = _counts(gpus, MAX_GPUS)
    needs = shared.needs_from(engine, engine_args, device, memory_gib, kv_replication)
    if context is not None and needs.memory_bytes is None:
        raise typer.BadParameter("needs a GPU: add --device or --memory-gib", param_hint="--context")
    if concurrency is not None and context is None:
        raise typer.BadParameter("needs --context", param_hint="--concurrency")
    needs = replace(needs, cache_dtype=cache_dtype.value, context=context, concurrency=concurrency or 1)
    shape = load_shape(model, Path(), revision)
    if needs.argument_errors:
        raise ShardplanError(*needs.argument_errors)
    knows_memory = needs.memory_bytes is not None and not shape.unknown
    verdicts = judge_all(shape, counts, needs)
    fewest = smallest(shape, needs) if knows_memory else ()
    if output_format is Format.JSON:
        print(listing.as_json(verdicts, fewest))
        return
    general = tuple(model_warnings(shape, needs))
    print(listing.as_text(verdicts, general))
    if knows_memory:
        print(f"\n{listing.describe_smallest(fewest, needs)}")
    report(general)
