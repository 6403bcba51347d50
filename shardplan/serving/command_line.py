"""Builds the command line that starts an engine's own server with a verified mapping."""

import shlex
from dataclasses import replace

from shardplan.compiler.serving.engine import Engine
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.serving.edit_notes import edit_notes, several_nodes
from shardplan.serving.engines import WRITERS
from shardplan.serving.request import DeployRequest, verify_mapping


def engine_command(engine: Engine, request: DeployRequest) -> tuple[str, Diagnostics]:
    """The command, quoted for a shell, with its warnings and notes. Raises if the mapping is invalid."""
    found = verify_mapping(request, replace(request.needs, engine=engine), "")
    writer = WRITERS[engine.name]
    launch = request.launch
    edited = writer.write_for_server(request.needs.arguments, launch)
    found += (
        *edit_notes(engine, launch, request.needs.arguments, edited, ""),
        *several_nodes(launch, f"start it on each node with {engine.title}'s own multi-node flags or launcher"),
    )
    words = (*writer.server_command, request.model_path or request.model, *edited.words)
    return shlex.join(words), found
