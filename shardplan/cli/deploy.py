"""`shardplan deploy`"""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardplan.cli import serving_options as shared
from shardplan.cli.output import refuse_to_overwrite, report
from shardplan.files.text import read_text, write_text
from shardplan.reports.diagnostics import printable
from shardplan.schemas.graph.sources import FolderSource


class PhaseName(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


def deploy(
    model: shared.ModelArgument,
    mapping: Annotated[str, typer.Option(help="TP=8, TEP=8, DEP=16, TP=8,PP=2, TEP=4,DP=2, ...")],
    base: Annotated[Path | None, typer.Option(help="The DynamoGraphDeployment to start from.")] = None,
    phase: Annotated[PhaseName, typer.Option(help="Which worker to edit.")] = PhaseName.DECODE,
    gpus_per_node: Annotated[
        int | None,
        typer.Option(min=1, help="The most GPUs in one pod. Default: as the base or the device tells, or 8."),
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: print. May be the base.")] = None,
    worker: Annotated[str | None, typer.Option(help="The worker's name, if several serve the phase.")] = None,
    model_path: Annotated[str | None, typer.Option(help="Also set what the engine loads.")] = None,
    adapter_path: Annotated[str | None, typer.Option(help="Where the engine finds the adapter.")] = None,
    engine: shared.EngineOption = None,
    engine_version: Annotated[
        str | None, typer.Option(help="The engine's release. Default: from the base's image, or the newest known.")
    ] = None,
    engine_args: shared.EngineArgsOption = "",
    device: shared.DeviceOption = None,
    memory_gib: shared.MemoryOption = None,
    kv_replication: shared.ReplicationOption = True,
    revision: shared.RevisionOption = None,
    base_model: shared.BaseModelOption = None,
) -> None:
    """Verify a mapping and write it into a Dynamo deployment. Without --base, print the engine's command line."""
    from shardplan.schemas.saved_adapter import OWN_CONFIG, PEFT_CONFIG
    from shardplan.serving.command_line import engine_command
    from shardplan.serving.dynamo.deployment_file import edit_text
    from shardplan.serving.exports import load_served
    from shardplan.serving.request import DeployRequest

    chosen, release = shared.mapping_from(mapping), shared.version_from(engine_version)
    if base is not None and engine_args:
        raise typer.BadParameter("with --base, write these into the worker's arguments", param_hint="--engine-args")
    if model_path is not None and (not model_path or model_path.startswith("-")):
        raise typer.BadParameter("should be a hub id or a path", param_hint="--model-path")
    if output is not None:
        refuse_to_overwrite(
            output, Path(model), Path(model, "config.json"), Path(model, PEFT_CONFIG), Path(model, OWN_CONFIG)
        )
    needs = shared.needs_from(engine, engine_args, device, memory_gib, kv_replication)
    if base is None and needs.engine is None:
        raise typer.BadParameter("give a deployment to edit, or --engine for a command line", param_hint="--base")
    served = load_served(model, revision, base_model)
    source, adapter = served.source, served.adapter
    if adapter_path is not None:
        if adapter is None or not adapter_path:
            raise typer.BadParameter("should be a path, and MODEL an adapter's folder", param_hint="--adapter-path")
        adapter = replace(adapter, path=adapter_path)
    request = DeployRequest(
        # Engines load a folder or a hub id, and not a config.json or a lock file.
        model=source.path if isinstance(source, FolderSource) else source.id,
        shape=served.shape,
        mapping=chosen,
        phase=phase.value,
        gpus_per_node=gpus_per_node,
        needs=replace(needs, adapter=adapter.settings if adapter else None),
        worker=worker,
        model_path=model_path,
        engine_version=release,
        adapter=adapter,
    )
    if base is not None:
        text, edited = edit_text(base, read_text(base), request)
        found = edited.diagnostics
        subject = f"the {edited.engine.title} worker {edited.worker}"
    else:
        assert needs.engine is not None
        line, found = engine_command(needs.engine, request)
        text = f"{line}\n"
        subject = f"the {needs.engine.title} command"
    report(found)
    if output is None:
        sys.stdout.write(text)
    else:
        write_text(output, text)
        print(printable(f"{output}: {subject} runs {phase.value} as {chosen.label}"), file=sys.stderr)
