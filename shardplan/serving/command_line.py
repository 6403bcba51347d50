"""Builds the command line that starts an engine's own server with a verified mapping."""

import shlex
from dataclasses import replace

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.needs import USUAL_NODE, node_size_of
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.serving.edit_notes import edit_notes, several_nodes
from shardplan.serving.engines import WRITERS
from shardplan.serving.request import DeployRequest, verify_mapping
from shardplan.serving.writer import Launch


def _launch(engine: Engine, request: DeployRequest) -> Launch:
    return request.launch(engine, request.gpus_per_node or node_size_of(request.needs.device) or USUAL_NODE)


def _arguments(engine: Engine, request: DeployRequest) -> Arguments:
    writer, launch = WRITERS[engine.name], _launch(engine, request)
    edited = writer.write_for_server(request.needs.arguments, launch)
    if request.adapter is None:
        return edited
    start = replace(request.needs, arguments=edited).start(engine, request.shape, request.mapping)
    return writer.name_adapter(start.arguments, launch, request.adapter)


def command_words(engine: Engine, request: DeployRequest) -> tuple[str, ...]:
    """The command for any mapping, valid or not."""
    model = request.model_path or request.model
    return (*WRITERS[engine.name].server_command, model, *_arguments(engine, request).words)


def engine_command(engine: Engine, request: DeployRequest) -> tuple[str, Diagnostics]:
    """The command, quoted for a shell, with its warnings and notes. Raises if the mapping is invalid."""
    engine = engine.at(request.engine_version)
    found = verify_mapping(request, replace(request.needs, engine=engine), "")
    launch = _launch(engine, request)
    found += (
        *edit_notes(engine, launch, request.needs.arguments, _arguments(engine, request), ""),
        *several_nodes(launch, f"start it on each node with {engine.title}'s own multi-node flags or launcher"),
    )
    return shlex.join(command_words(engine, request)), found
