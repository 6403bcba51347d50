"""Writes a verified mapping into a parsed DynamoGraphDeployment."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardplan.compiler.serving.arguments import Arguments, Flag, option
from shardplan.compiler.serving.engine import Engine
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, ShardplanError
from shardplan.serving.dynamo.resources import set_resources
from shardplan.serving.dynamo.workers import Section, find_worker, section_at, workers_of
from shardplan.serving.edit_notes import edit_notes, several_nodes, unread_variables
from shardplan.serving.engines import WRITERS
from shardplan.serving.request import DeployRequest, verify_mapping

_SERVED_NAME = option("--served-model-name")


@dataclass(frozen=True)
class EditedDeployment:
    document: Section
    worker: str
    engine: Engine
    diagnostics: Diagnostics


def _copy_without_aliases(value: object) -> object:
    """A deep copy in which values that shared a YAML anchor are separate, so that one can change alone."""
    if isinstance(value, dict):
        return {key: _copy_without_aliases(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_without_aliases(item) for item in value]
    return value


def _with_model(arguments: Arguments, model_flag: Flag, model_path: str | None) -> Arguments:
    if model_path is None:
        return arguments
    if arguments.value(_SERVED_NAME) == arguments.value(model_flag):
        arguments = arguments.updating(_SERVED_NAME, model_path)
    return arguments.setting(model_flag, model_path)


def _model_name(source: str) -> str:
    """The last part of a hub id, a path or a folder in the hub's cache, in lower case."""
    folder = re.sub(r"(/snapshots/\w+)?/*$", "", source.lower())
    return re.split(r"/|--", folder)[-1]


def _other_model(request: DeployRequest, loaded: str | None, path: str) -> Iterator[Diagnostic]:
    """Warns if the worker loads another model than the one that was verified."""
    if request.model_path is not None or not loaded or "$" in loaded:
        return
    if _model_name(loaded) != _model_name(request.model):
        message = f"the worker loads {loaded}, and {request.mapping.label} was verified for {request.model}"
        yield codes.OTHER_MODEL.at(path, message, "if these differ, set what the worker loads with --model-path")


def edit_deployment(original: Section, request: DeployRequest) -> EditedDeployment:
    """A copy in which only the worker's arguments, GPU amounts and node count differ. Raises if it cannot be made."""
    document = section_at(_copy_without_aliases(original))
    worker = find_worker(document, request.phase, request.worker)
    call = worker.call()
    engine = call.engine
    if request.needs.engine not in (None, engine):
        message = f"the worker {worker.name} runs {engine.name}"
        raise ShardplanError(codes.NO_WORKER.at(worker.path, message, "leave --engine out, or use another base"))
    found = verify_mapping(request, replace(request.needs, engine=engine, arguments=call.arguments), worker.path)

    writer = WRITERS[engine.name]
    launch = replace(request.launch, serves_both_phases=len(workers_of(document)) == 1)
    edited = writer.write_for_dynamo(_with_model(call.arguments, writer.model_flag, request.model_path), launch)
    for key, items in call.lists_with(edited).items():
        if items or worker.container.get(key):
            worker.container[key] = items
    set_resources(worker, launch)

    found += (
        *_other_model(request, edited.value(writer.model_flag), worker.path),
        *unread_variables(edited, worker.path),
        *edit_notes(engine, launch, call.arguments, edited, worker.path),
    )
    if launch.gpus_per_pod < request.gpus_per_node:
        found += tuple(several_nodes(launch, f"a multiple of {request.gpus_per_node} GPUs would fill the nodes"))
    return EditedDeployment(document, worker.name, engine, found)
