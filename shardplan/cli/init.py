"""`shardplan init`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardplan.compiler.compile import cluster_errors
from shardplan.compiler.paths import seen_from
from shardplan.files.paths import way_between
from shardplan.files.starter_spec import starting_spec
from shardplan.files.text import write_text
from shardplan.models.sources import find_model_files, parse_config
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import HubSource
from shardplan.schemas.spec import Cluster, Model, Spec
from shardplan.schemas.spec.data import HUB_PREFIX


def init(
    model: Annotated[str, typer.Argument(help="A hub id, a folder, a config.json or a lock file.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a new file. Default: print.")] = None,
    data: Annotated[str | None, typer.Option(help="The data. Default: train.jsonl beside the spec.")] = None,
    device: Annotated[str, typer.Option(help="cpu, h100-80gb, a100-40gb, ...")] = "cpu",
    nodes: Annotated[int, typer.Option(min=1, max=2**20)] = 1,
    devices_per_node: Annotated[int, typer.Option(min=1, max=2**20)] = 1,
) -> None:
    """Write a commented spec to start from."""
    if not model or not device:
        raise typer.BadParameter("it is empty", param_hint="--device" if model else "MODEL")
    if output is not None and os.path.isfile(output):  # noqa: PTH113 (Path.is_file may raise)
        raise typer.BadParameter(f"{output} already exists", param_hint="--output")
    cluster = Cluster(nodes=nodes, devices_per_node=devices_per_node, device=device)
    if errors := cluster_errors(Spec(model=Model(source=model), cluster=cluster)):
        raise ShardplanError(*errors)
    files = find_model_files(model, Path())
    parse_config(files.config)

    way_here = way_between(output.parent, Path()) if output else "."
    if isinstance(files.source, HubSource):
        source, name = model, Path(model).name
    else:
        source, name = seen_from(way_here, model), Path(files.source.path).resolve().name
    if data and not data.startswith(HUB_PREFIX):
        data = seen_from(way_here, data)
    text = starting_spec(source, name, data or "train.jsonl", cluster)
    if output is None:
        print(text, end="")
    else:
        write_text(output, text)
        print(f"{output}: edit it, then run `shardplan check` on it")
