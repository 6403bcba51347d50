"""Writes a verified mapping into a parsed DynamoGraphDeployment."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardplan.compiler.serving.arguments import Arguments, Flag, option
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.needs import USUAL_NODE, Needs, node_size_of
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, ShardplanError
from shardplan.serving.dynamo.dependents import NodeChange, left_alone
from shardplan.serving.dynamo.images import release_of
from shardplan.serving.dynamo.resources import Pods, node_size_in, pods_of, set_resources
from shardplan.serving.dynamo.settings_files import ConfigMaps, with_settings_file
from shardplan.serving.dynamo.workers import Section, Worker, find_worker, role_by_flags, section_at, workers_of
from shardplan.serving.edit_notes import edit_notes, several_nodes, unread_variables
from shardplan.serving.engines import WRITERS
from shardplan.serving.request import DeployRequest, verify_mapping
from shardplan.serving.writer import Launch

_ADAPTER_FLAG = re.compile(r"--[\w-]*lora|lora_config")
_SERVED_NAME = option("--served-model-name")


@dataclass(frozen=True)
class EditedDeployment:
    document: Section
    worker: str
    engine: Engine
    diagnostics: Diagnostics
    change: NodeChange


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


def _node_notes(launch: Launch, node_size: int | None, largest_pod: int, path: str) -> Iterator[Diagnostic]:
    """`node_size` is None if nothing told it."""
    if node_size is None and 1 < largest_pod < launch.gpus_per_pod:
        message = f"a pod now has {launch.gpus_per_pod} GPUs, and the largest in the base has {largest_pod}"
        yield codes.NODE_SIZE.at(path, message, f"if a node has only {largest_pod}, add --gpus-per-node {largest_pod}")
    if launch.gpus_per_pod < (size := node_size or USUAL_NODE):
        yield from several_nodes(launch, f"a multiple of {size} GPUs would fill the nodes")


def _with_mapping(
    arguments: Arguments, effective: Arguments, engine: Engine, launch: Launch, keeps_pods: bool
) -> Arguments:
    """A worker that already runs the mapping stays as it is, unless it is the only one and changes its phase.

    `effective` has the settings of the worker's file too, if that could be read.
    """
    writer = WRITERS[engine.name]
    if keeps_pods and effective.has(writer.worker_file_flag):  # the file's limits may be tuned for this very mapping
        launch = replace(launch, phase="decode", serves_both_phases=False)
    edited = writer.write_for_dynamo(arguments, launch)
    if not (keeps_pods and writer.has_mapping(effective, launch)):
        return edited
    if not launch.serves_both_phases:
        return arguments
    # Only a change of phase sets or removes both limits.
    before, after = engine.as_flags(arguments), engine.as_flags(edited)
    has_new_limits = any(before.value(flag) != after.value(flag) for flag in writer.limit_flags)
    lost_limits = all(before.has(flag) and not after.has(flag) for flag in writer.limit_flags)
    return edited if (has_new_limits if launch.phase == "prefill" else lost_limits) else arguments


def _with_adapter(
    arguments: Arguments, engine: Engine, launch: Launch, request: DeployRequest, needs: Needs
) -> Arguments:
    if request.adapter is None:
        return arguments
    if any(_ADAPTER_FLAG.match(word) and word not in arguments.words for word in needs.arguments.words):
        message = "the worker's settings file has adapters' settings, which new flags would override"
        raise ShardplanError(codes.CANNOT_EDIT.at("", message, "add the adapter there, or make those settings flags"))
    arguments = replace(needs, arguments=arguments).start(engine, launch.shape, launch.mapping).arguments
    name_adapter = WRITERS[engine.name].name_adapter_for_dynamo
    return name_adapter(arguments, launch, request.adapter) if name_adapter else arguments


def _adapter_notes(request: DeployRequest, engine: Engine, worker: Worker, before: Arguments) -> Iterator[Diagnostic]:
    if (adapter := request.adapter) is None:
        return
    if "scoring_head" in adapter.settings.features and before.value(option("--runner")) != "pooling":
        message = "the adapter has a scoring head, so the worker now classifies, and no longer generates text"
        yield codes.WORKER_CLASSIFIES.at(worker.path, message, "to go on serving chat, give the adapter its own worker")
    if WRITERS[engine.name].name_adapter_for_dynamo:
        message = f"the worker loads the adapter from {adapter.path}"
        yield codes.LOAD_ADAPTER.at(worker.path, message, "mount it there, or give its place with --adapter-path")
    else:
        message = (
            f"the worker now has room for the adapter, and Dynamo loads adapters only into a running {engine.title}"
        )
        hint = f"set DYN_LORA_ENABLED=true on the worker, then have it load {adapter.path}"
        yield codes.LOAD_ADAPTER.at(worker.path, message, hint)


def _node_change(worker: Worker, launch: Launch, request: DeployRequest, has_mapping: bool) -> NodeChange:
    """Pods whose counts are variables stay for their own mapping. Across nodes, they do not tell a node's size."""
    before = pods_of(worker)
    if (before.has_variable_nodes or before.has_variable_gpus) and request.gpus_per_node is None:
        if has_mapping:
            return NodeChange(worker, before, before)
        if "multinode" in worker.member and before.has_variable_gpus:
            message = "the worker spans nodes, and a variable gives their size"
            raise ShardplanError(codes.CANNOT_EDIT.at(worker.path, message, "give it with --gpus-per-node"))
    return NodeChange(worker, before, Pods(launch.nodes, launch.gpus_per_pod))


def edit_deployment(original: Section, request: DeployRequest, config_maps: ConfigMaps) -> EditedDeployment:
    """A copy in which only the worker's arguments, GPU amounts and node count differ. Raises if it cannot be made."""
    document = section_at(_copy_without_aliases(original))
    worker, workers = find_worker(document, request.phase, request.worker), workers_of(document)
    call = worker.call()
    if request.needs.engine and request.needs.engine.name != call.engine.name:
        message = f"the worker {worker.name} runs {call.engine.name}"
        raise ShardplanError(codes.NO_WORKER.at(worker.path, message, "leave --engine out, or use another base"))
    writer, given = WRITERS[call.engine.name], request.engine_version
    effective = with_settings_file(call.arguments, writer, worker, config_maps)
    release, found = (given, ()) if given else release_of(worker, call.engine, effective)
    engine = call.engine.at(release)

    before = pods_of(worker)
    largest_pod = max(pods_of(each).gpus_each or 0 for each in workers)
    node_size = request.gpus_per_node or node_size_in(worker, workers) or node_size_of(request.needs.device)
    launch = request.launch(engine, node_size or max(USUAL_NODE, largest_pod))
    if request.gpus_per_node is None and before.nodes * (before.gpus_each or 0) == request.mapping.devices:
        launch = replace(launch, nodes=before.nodes)
    launch = replace(launch, serves_both_phases=len(workers) == 1 and role_by_flags(worker) is None)
    change = _node_change(worker, launch, request, writer.has_mapping(effective, launch))
    keeps_pods = change.after == before

    needs = replace(request.needs, engine=engine, arguments=effective, gpus_per_node=node_size)
    found += verify_mapping(request, needs, worker.path)
    edited = _with_model(call.arguments, writer.model_flag, request.model_path)
    edited = _with_mapping(edited, effective, engine, launch, keeps_pods)
    edited = _with_adapter(edited, engine, launch, request, needs)
    for key, items in call.lists_with(edited).items():
        if items or worker.container.get(key):
            worker.container[key] = items

    outcome = with_settings_file(edited, writer, worker, config_maps)
    if outcome != edited and not writer.has_mapping(outcome, launch):
        message = f"{edited.value(writer.worker_file_flag)} has parallel settings that undo {request.mapping.label}"
        raise ShardplanError(codes.CANNOT_EDIT.at(worker.path, message, "remove them from its ConfigMap"))
    found += (
        *_other_model(request, outcome.value(writer.model_flag), worker.path),
        *unread_variables(edited, worker.path),
        *edit_notes(engine, launch, effective, outcome, worker.path),
        *_adapter_notes(request, engine, worker, effective),
    )
    if not keeps_pods:
        set_resources(worker, launch)
        found += (
            *_node_notes(launch, node_size, largest_pod, worker.path),
            *left_alone(document, change, edited, request.phase),
        )
    return EditedDeployment(document, worker.name, engine, found, change)
