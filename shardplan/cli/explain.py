"""`shardplan explain` and `shardplan diff`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import remarks_on, report_on
from shardplan.cli.output import DeviceOption, GpusOption, SetOption, refuse_to_overwrite, report, with_devices
from shardplan.compiler.wording import suggest
from shardplan.files.formats import as_stored
from shardplan.files.text import read_text, write_text
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan, ServingPlan


def _compiled(file: Path, overrides: Sequence[str], plan_folder: Path | None = None) -> Plan | ServingPlan:
    result = report_on(file, plan_folder, overrides)
    if result.compiled is None:
        raise ShardplanError(*result.diagnostics)
    report(remarks_on(file, overrides))
    return result.compiled


def _explain_code(slug: str) -> None:
    from shardplan.reports.catalog import all_codes

    known = all_codes()
    if slug not in known:
        hint = suggest(slug, known, "name a spec, a plan or a diagnostic's code")
        raise ShardplanError(codes.FILE_UNREADABLE.at("", f"{slug} is neither a file nor a code", hint))
    print(f"{known[slug].severity}[{slug}]: {known[slug].description}")


def explain(
    subject: Annotated[Path, typer.Argument(metavar="FILE|CODE", help="A spec, recipe, plan or diagnostic's code.")],
    overrides: SetOption,
    html: Annotated[Path | None, typer.Option(metavar="PAGE", help="Write one offline HTML page instead.")] = None,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Show a plan: its mesh, memory, units, traffic, adapters, serving and choices. Or say what a code means."""
    from shardplan.checking.sample import local_tables
    from shardplan.reports.facts import tables_of
    from shardplan.reports.tables import as_text

    overrides = with_devices(overrides, gpus, device)
    if html is None and str(subject) == subject.stem and not os.path.isfile(subject):  # noqa: PTH113 (it may be too long for a path)
        _explain_code(subject.name)
    elif html is None:
        plan = _compiled(subject, overrides)
        print(as_text([*tables_of(plan), *local_tables(plan, subject.parent)]))
    else:
        from shardplan.reports.page import as_html

        refuse_to_overwrite(html, subject, option="--html")
        plan = _compiled(subject, overrides)
        write_text(html, as_html(plan, subject.name, local_tables(plan, subject.parent)))
        print(html)


def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="A spec or a plan.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="A spec or a plan.")],
    overrides: SetOption,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit with 1 if they differ.")] = False,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Show what changed between two plans. --set changes B, or A if only A is a spec."""
    from shardplan.reports.changes import changes_between, effect_on_results
    from shardplan.reports.tables import as_text

    overrides = with_devices(overrides, gpus, device)
    # A spec is compiled for the folder of the plan that it is compared with, so that their relative paths agree.
    plans = [file for file in (before, after) if as_stored(file, read_text(file)) is not None]
    folder = (plans[0] if plans else before).parent
    old = _compiled(before, overrides if after in plans else (), folder)
    new = _compiled(after, () if after in plans else overrides, folder)
    changes = changes_between(old, new)
    print(as_text(changes) if changes else "The plans are the same.")
    if changes and (effect := effect_on_results(old, new)):
        print(f"\n{effect}")
    raise typer.Exit(1 if changes and exit_code else 0)
