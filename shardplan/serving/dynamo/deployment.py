"""Writes a verified mapping into a DynamoGraphDeployment, or into an engine's own command line."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from returns.result import Failure, Success

from shardplan.compiler.results import Checked
from shardplan.compiler.serving.arguments import Arguments, option
from shardplan.compiler.serving.engine import Engine, Launch
from shardplan.compiler.serving.verdicts import Needs, diagnostics_for, judge, model_warnings
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, ShardplanError
from shardplan.schemas.serving import ParallelMapping, Phase
from shardplan.schemas.serving.shape import ServingShape
from shardplan.serving.dynamo.remarks import edit_remarks, unread_variables
from shardplan.serving.dynamo.workers import Section, Worker, find_worker, section_at, workers_of

_RDMA = "rdma/ib"
_SERVED_NAME = option("--served-model-name")


@dataclass(frozen=True)
class Order:
    """What to deploy."""

    model: str
    shape: ServingShape
    mapping: ParallelMapping
    phase: Phase
    gpus_per_node: int = 8
    needs: Needs = field(default_factory=Needs)
    worker: str | None = None
    model_path: str | None = None
    """What the engine should load, if that is to change."""

    @property
    def launch(self) -> Launch:
        # Pods are alike, so the fewest nodes that share the GPUs equally.
        devices = self.mapping.devices
        per_pod = max(gpus for gpus in range(1, min(devices, self.gpus_per_node) + 1) if devices % gpus == 0)
        return Launch(self.mapping, self.phase, devices // per_pod, self.shape.context)


@dataclass(frozen=True)
class Deployed:
    document: Section
    worker: str
    engine: Engine
    diagnostics: Diagnostics


def _verified(order: Order, needs: Needs, path: str) -> Diagnostics:
    verdict = judge(order.shape, order.mapping, needs)
    found = (*diagnostics_for(order.shape, verdict, needs, path), *model_warnings(order.shape, needs))
    if not verdict.valid:
        raise ShardplanError(*found)
    return found


def _unshared(value: object) -> object:
    """A copy in which what YAML aliases shared can change in one place alone."""
    if isinstance(value, dict):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def _opened(parent: Section, key: str) -> Section:
    if parent.get(key) is None:
        parent[key] = {}
    if not isinstance(section := parent[key], dict):
        raise ShardplanError(codes.CANNOT_EDIT.at("", f"the worker's {key} is not a mapping", "fix or remove it"))
    return section


def _set_resources(worker: Worker, launch: Launch) -> None:
    def is_gpu(key: object) -> bool:
        return str(key).rpartition("/")[2] == "gpu"

    limits = _opened(_opened(worker.member if worker.is_alpha else worker.container, "resources"), "limits")
    if not any(map(is_gpu, (*limits, *section_at(limits, "custom")))):
        limits["gpu" if worker.is_alpha else "nvidia.com/gpu"] = None
    for owner in (worker.member, worker.container):
        for place in (("limits",), ("requests",), ("limits", "custom"), ("requests", "custom")):
            amounts = section_at(owner, "resources", *place)
            amounts.update({key: str(launch.gpus_per_pod) for key in amounts if is_gpu(key) or key == _RDMA})
    if launch.nodes > 1:
        _opened(worker.member, "multinode")["nodeCount"] = launch.nodes
    else:
        worker.member.pop("multinode", None)


def _with_model(engine: Engine, arguments: Arguments, model_path: str | None) -> Arguments:
    if model_path is None:
        return arguments
    if arguments.value(_SERVED_NAME) == arguments.value(engine.model_flag):
        arguments = arguments.updating(_SERVED_NAME, model_path)
    return arguments.setting(engine.model_flag, model_path)


def _looks_like(model: str, loaded: str) -> bool:
    """Whether two hub ids or paths end in the same model name."""

    def name(source: str) -> str:
        folder = re.sub(r"(/snapshots/\w+)?/*$", "", source.lower())
        return re.split(r"/|--", folder)[-1]

    return name(model) == name(loaded)


def _other_model(order: Order, engine: Engine, arguments: Arguments, path: str) -> Iterator[Diagnostic]:
    loaded = arguments.value(engine.model_flag)
    if order.model_path is None and loaded and "$" not in loaded and not _looks_like(order.model, loaded):
        message = f"the worker loads {loaded}, and {order.mapping.label} was verified for {order.model}"
        yield codes.OTHER_MODEL.at(path, message, "if these differ, set what the worker loads with --model-path")


def _spread(order: Order, hint: str) -> Iterator[Diagnostic]:
    launch = order.launch
    if launch.nodes > 1:
        message = f"{order.mapping.label} takes {launch.gpus_per_pod} GPUs on each of {launch.nodes} nodes"
        yield codes.SEVERAL_NODES.at("", message, hint)


def _edit(original: Section, order: Order) -> Deployed:
    document = section_at(_unshared(original))
    worker = find_worker(document, order.phase, order.worker)
    call, launch = worker.call(), replace(order.launch, serves_both_phases=len(workers_of(document)) == 1)
    engine = call.engine
    if order.needs.engine not in (None, engine):
        message = f"the worker {worker.name} runs {engine.name}"
        raise ShardplanError(codes.NO_WORKER.at(worker.path, message, "leave --engine out, or use another base"))
    found = _verified(order, replace(order.needs, engine=engine, arguments=call.arguments), worker.path)
    edited = engine.write(_with_model(engine, call.arguments, order.model_path), launch)
    lists = call.lists_with(edited)
    worker.container.update({key: items for key, items in lists.items() if items or worker.container.get(key)})
    _set_resources(worker, launch)
    found += (
        *_other_model(order, engine, edited, worker.path),
        *unread_variables(edited, worker.path),
        *edit_remarks(engine, launch, call.arguments, edited, worker.path),
    )
    if launch.gpus_per_pod < order.gpus_per_node:
        found += tuple(_spread(order, f"a multiple of {order.gpus_per_node} GPUs would fill the nodes"))
    return Deployed(document, worker.name, engine, found)


def edit_deployment(document: Section, order: Order) -> Checked[Deployed]:
    """A new document. Only the worker's arguments, GPU amounts and node count differ."""
    try:
        return Success(_edit(document, order))
    except ShardplanError as error:
        return Failure(error.diagnostics)


def read_mapping(document: Section, phase: Phase, worker: str | None = None) -> ParallelMapping | None:
    call = find_worker(document, phase, worker).call()
    return call.engine.read(call.arguments)


def engine_command(engine: Engine, order: Order) -> Checked[tuple[str, Diagnostics]]:
    """The engine's own command line, quoted for a shell."""
    try:
        found = _verified(order, replace(order.needs, engine=engine), "")
    except ShardplanError as error:
        return Failure(error.diagnostics)
    edited = engine.write_for_server(order.needs.arguments, order.launch)
    found += tuple(edit_remarks(engine, order.launch, order.needs.arguments, edited, ""))
    words = (*engine.server, order.model_path or order.model, *edited.words)
    hint = f"start it on each node with {engine.title}'s own multi-node flags or launcher"
    return Success((shlex.join(words), (*found, *_spread(order, hint))))
