"""`shardplan preview`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from shardplan.api import load_plan, located, remarks_on
from shardplan.cli.output import DeviceOption, Format, FormatOption, GpusOption, SetOption, report, with_devices
from shardplan.reports.diagnostics import printable
from shardplan.schemas.diagnostic import ShardplanError

_SHOWN = {Format.TEXT: 5, Format.JSON: 100}
_MOST_CHARACTERS = 4000


def _count_rows(counts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "rows", f"{counts['rows']:,}"
    yield counts["unit"], f"{counts['examples']:,}, and {counts['evaluation_examples']:,} to evaluate on"
    yield "tokens", f"{counts['tokens']:,}"
    yield "labelled", f"{counts['labelled_tokens']:,} ({counts['labelled_share']:.0%})"
    yield "lengths", ", ".join(f"{name} {length:,}" for name, length in counts["lengths"].items())
    yield "split", f"{counts['split']:,} longer than {counts['max_length']:,} tokens"
    yield "truncated", f"{counts['truncated']:,}, which lose {counts['truncated_tokens']:,} tokens"
    yield "dropped", f"{counts['dropped']:,}, with {counts['dropped_tokens']:,} tokens"
    if counts["duplicates"]:
        yield "duplicates", f"{counts['duplicates']:,}, which are left out"
    yield "with no label", f"{counts['unlabelled']:,}, which are left out"
    yield "steps", f"{counts['steps']:,}"
    if len(counts["sources"]) > 1:
        for source in counts["sources"]:
            passes = source["share"] * counts["examples"] / max(source["examples"], 1)
            yield (
                source["path"],
                f"{source['examples']:,} examples, {source['share']:.0%} of the mix, {passes:.2f} passes an epoch",
            )


def preview(
    file: Annotated[Path, typer.Argument(metavar="SPEC", help="A spec, a recipe or a plan.")],
    overrides: SetOption,
    count: Annotated[int | None, typer.Option("--count", "-n", min=0, help="Default: 5, or 100 as JSON.")] = None,
    output_format: FormatOption = Format.TEXT,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Show the first examples as they will be trained, with their labels marked, and count all the data."""
    from shardplan.checking.preview import preview_plan
    from shardplan.reports.examples import LEGEND, shortened
    from shardplan.reports.tables import Table, as_text

    overrides = with_devices(overrides, gpus, device)
    plan = load_plan(file, overrides)
    report(remarks_on(file, overrides))
    try:
        found = preview_plan(plan, file.parent, _SHOWN[output_format] if count is None else count)
    except ShardplanError as error:
        raise ShardplanError(*located(file, error.diagnostics, overrides)) from None
    if output_format == Format.JSON:
        examples = [
            {"input_ids": each.input_ids, "labels": each.labels, "text": text}
            | ({} if each.score is None else {"label": each.score})
            | ({} if side is None else {"example": number, "side": side})
            for (number, each, side), text in zip(found.shown, found.texts, strict=True)
        ]
        print(json.dumps({"examples": examples, "counts": found.counts}))
        return
    for (number, example, side), text in zip(found.shown, found.texts, strict=True):
        title = f"Example {number}" + (f", {side}" if side else "")
        print(f"{title}: {len(example.input_ids):,} tokens, {example.label_count:,} labelled")
        print(*(f"  {printable(line)}" for line in shortened(text, _MOST_CHARACTERS).split("\n")), "", sep="\n")
    print(as_text([Table("Counts", (), list(_count_rows(found.counts)), LEGEND)]))
