"""Builds the command line that starts an engine's own server with a verified mapping."""

import shlex
from dataclasses import replace

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.needs import Needs
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.serving.edit_notes import edit_notes, several_nodes
from shardplan.serving.engines import WRITERS
from shardplan.serving.request import DeployRequest, verify_mapping
from shardplan.serving.writer import Launch


def _needs(engine: Engine, request: DeployRequest) -> Needs:
    return replace(request.needs, engine=engine, gpus_per_node=request.gpus_per_node)


def _arguments(engine: Engine, request: DeployRequest, launch: Launch) -> Arguments:
    writer = WRITERS[engine.name]
    edited = writer.write_for_server(request.needs.arguments, launch)
    if request.adapter is None:
        return edited
    start = replace(request.needs, arguments=edited).start(engine, request.shape, request.mapping)
    return writer.name_adapter(start.arguments, launch, request.adapter)


def _words(engine: Engine, request: DeployRequest, arguments: Arguments) -> tuple[str, ...]:
    return (*WRITERS[engine.name].server_command, request.model_path or request.model, *arguments.words)


def command_words(engine: Engine, request: DeployRequest) -> tuple[str, ...]:
    """The command for any mapping, valid or not."""
    launch = request.launch(engine, _needs(engine, request).node_size)
    return _words(engine, request, _arguments(engine, request, launch))


def engine_command(engine: Engine, request: DeployRequest) -> tuple[str, Diagnostics]:
    """The command, quoted for a shell, with its warnings and notes. Raises if the mapping is invalid."""
    engine = engine.at(request.engine_version)
    needs = _needs(engine, request)
    found, launch = verify_mapping(request, needs, ""), request.launch(engine, needs.node_size)
    arguments = _arguments(engine, request, launch)
    found += (
        *edit_notes(engine, launch, needs.arguments, arguments, ""),
        *several_nodes(launch, f"start it on each node with {engine.title}'s own multi-node flags or launcher"),
    )
    return shlex.join(_words(engine, request, arguments)), found
