"""`shardplan inspect`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import inspect_model
from shardplan.cli.output import refuse_to_overwrite
from shardplan.reports.diagnostics import printable
from shardplan.schemas.graph.modules import Linear
from shardplan.schemas.names import generalize
from shardplan.schemas.spec import Model


def inspect(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a config.json.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a lock file.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the repository's code.")] = False,
) -> None:
    """Record a model's graph. Without --output, list its modules."""
    if not model:
        raise typer.BadParameter("it is empty", param_hint="MODEL")
    if output is not None:
        refuse_to_overwrite(output, Path(model), Path(model, "config.json"))
    graph = inspect_model(
        Model(source=model, revision=revision or None, trust_remote_code=trust_remote_code), output
    ).graph
    parameters = sum(parameter.elements for parameter in graph.parameters)
    print(f"{output or model}: {graph.architecture}, {parameters:,} parameters in {len(graph.blocks)} blocks")
    if output is None:
        kinds = (
            (each.name, each.role if isinstance(each, Linear) and each.role else each.kind) for each in graph.modules
        )
        for (pattern, kind), count in Counter((generalize(name), kind) for name, kind in kinds).items():
            print(printable(f"  {pattern:60} {kind:16} x{count}"))
