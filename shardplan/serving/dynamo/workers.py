"""Finds the worker for a phase in a DynamoGraphDeployment, v1alpha1 or v1beta1."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardplan.compiler.serving.arguments import option, switch
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.wording import either
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.serving import Phase
from shardplan.serving.dynamo.containers import ENGINE_MODULES, EngineCall, engine_call

KIND = "DynamoGraphDeployment"
_ALPHA = "nvidia.com/v1alpha1"
_BETA = "nvidia.com/v1beta1"
_ROLES = ("prefill", "decode", "encode")

Section = dict[str, object]


@dataclass(frozen=True)
class Worker:
    name: str
    path: str
    member: Section
    """Its entry in `spec.services` or `spec.components`."""
    container: Section
    is_alpha: bool
    declared_engine: Engine | None

    def find_call(self) -> EngineCall | None:
        return engine_call(self.container, self.declared_engine)

    def call(self) -> EngineCall:
        if (found := self.find_call()) is None:
            modules = either(ENGINE_MODULES)
            message = f"cannot tell which engine the worker {self.name} runs"
            raise ShardplanError(codes.NO_WORKER.at(self.path, message, f"its main container should run {modules}"))
        return found


def section_at(parent: object, *keys: str) -> Section:
    """The mapping at `keys`, or an empty one."""
    for key in keys:
        parent = parent.get(key) if isinstance(parent, dict) else None
    return parent if isinstance(parent, dict) else {}


def entries_of(items: object) -> list[tuple[int, Section]]:
    return [(index, section_at(item)) for index, item in enumerate(items)] if isinstance(items, list) else []


def members_of(document: Section) -> Iterator[Worker]:
    spec = section_at(document, "spec")
    version = document.get("apiVersion")
    declared = ENGINES.get(str(spec.get("backendFramework")))
    if version == _ALPHA:
        for name, service in section_at(spec, "services").items():
            container = section_at(service, "extraPodSpec", "mainContainer")
            yield Worker(str(name), f"spec.services.{name}", section_at(service), container, True, declared)
    elif version == _BETA:
        for index, member in entries_of(spec.get("components")):
            containers = entries_of(section_at(member, "podTemplate", "spec").get("containers"))
            container = next((each for _, each in containers if each.get("name") == "main"), {})
            yield Worker(str(member.get("name")), f"spec.components.{index}", member, container, False, declared)
    else:
        message = f"apiVersion is {version}"
        raise ShardplanError(codes.NOT_A_DEPLOYMENT.at("apiVersion", message, f"use {_BETA} or {_ALPHA}"))


def workers_of(document: Section) -> list[Worker]:
    def is_worker(member: Worker) -> bool:
        kind = member.member.get("componentType" if member.is_alpha else "type")
        if kind:
            return kind in ("worker", *_ROLES)
        return engine_call(member.container, None) is not None

    return [member for member in members_of(document) if is_worker(member)]


def role_by_flags(worker: Worker) -> str | None:
    if (call := worker.find_call()) is None:
        return None
    mode = call.arguments.value(option("--disaggregation-mode"))
    for role in _ROLES:
        if mode == role or call.arguments.has(switch(f"--is-{role}-worker")):
            return role
    return None


def _role(worker: Worker) -> str | None:
    """The role that the worker declares, or else the one in its flags, or else the one in its name."""
    for key in ("subComponentType", "type", "componentType"):
        if worker.member.get(key) in _ROLES:
            return str(worker.member[key])
    return role_by_flags(worker) or next((role for role in _ROLES if role in worker.name.lower()), None)


def find_worker(document: Section, phase: Phase, name: str | None) -> Worker:
    workers = workers_of(document)
    if not workers:
        raise ShardplanError(codes.NO_WORKER.at("spec", "the deployment has no worker", "add a member of type worker"))
    if name is not None:
        matches = [worker for worker in workers if worker.name == name]
    elif len(workers) == 1:
        matches = workers if role_by_flags(workers[0]) in (None, phase) else []
    else:
        matches = [worker for worker in workers if _role(worker) == phase]
        if not matches and phase == "decode":  # beside a prefill worker, the one without a role decodes
            matches = [worker for worker in workers if _role(worker) is None]
    if len(matches) == 1:
        return matches[0]
    wanted = f"for {phase}" if name is None else f"named {name}"
    message = f"the deployment has {len(matches) or 'no'} workers {wanted}"
    hint = f"choose {either(worker.name for worker in matches or workers)} with --worker"
    raise ShardplanError(codes.NO_WORKER.at("spec", message, hint))
