"""`shardplan inspect`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from shardplan.api import inspect_model
from shardplan.cli.output import refuse_to_overwrite
from shardplan.reports.diagnostics import printable
from shardplan.schemas.graph.modules import Linear, Module
from shardplan.schemas.names import generalize
from shardplan.schemas.spec import Model


def _label(module: Module) -> str:
    return module.role if isinstance(module, Linear) and module.role else module.kind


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
    settings = Model(source=model, revision=revision or None, trust_remote_code=trust_remote_code)
    graph = inspect_model(settings, output).graph
    parameters = sum(parameter.elements for parameter in graph.parameters)
    print(f"{output or model}: {graph.architecture}, {parameters:,} parameters in {len(graph.blocks)} blocks")
    if output is None:
        counts = Counter((generalize(module.name), _label(module)) for module in graph.modules)
        for (pattern, kind), count in counts.items():
            print(printable(f"  {pattern:60} {kind:16} x{count}"))
