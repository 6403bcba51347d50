"""Finds what else in a deployment counts a worker's GPUs or nodes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from shardplan.compiler.serving.arguments import Arguments, option
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.serving import Phase
from shardplan.serving.dynamo.resources import RDMA, Pods, amounts_of, as_count, pod_spec_of
from shardplan.serving.dynamo.workers import Section, Worker, entries_of, members_of, section_at

COMPUTE_DOMAIN = "ComputeDomain"
_COUNTING_VARIABLE = re.compile(
    r"VISIBLE_DEVICES|WORLD_SIZE|NNODES|(NUM|N)_(NODES|GPUS)|(NODE|GPU)_COUNT|PER_NODE|_SIZE_LOCAL|PP_LAYER_PARTITION"
    r"|(^|_)([TDEP]P|PARALLEL)_SIZE"
)
_NETWORK_RESOURCE = re.compile(r"rdma|efa|roce|sriov|mlnx|hostdev", re.IGNORECASE)
_RANK_FLAGS = (option("--node-rank"), option("--data-parallel-start-rank", "-dpr"), option("--base-gpu-id"))


@dataclass(frozen=True)
class NodeChange:
    """How the pods of a worker change."""

    worker: Worker
    before: Pods
    after: Pods

    @property
    def _replicas(self) -> int | None:
        return as_count(self.worker.member.get("replicas", 1))

    @property
    def is_templated(self) -> bool:
        """Whether the pods change, and a variable hides by how many nodes."""
        return self.after != self.before and (self._replicas is None or self.before.has_variable_nodes)

    @property
    def added_nodes(self) -> int:
        return 0 if self.is_templated else (self.after.nodes - self.before.nodes) * (self._replicas or 0)

    @property
    def claim_templates(self) -> list[str]:
        claims = entries_of(pod_spec_of(self.worker).get("resourceClaims"))
        return [str(claim["resourceClaimTemplateName"]) for _, claim in claims if "resourceClaimTemplateName" in claim]


def _claim_template_of(domain: Section) -> str:
    return str(section_at(domain, "spec", "channel", "resourceClaimTemplate").get("name"))


def resized_domain(domain: Section, change: NodeChange) -> tuple[Section, Diagnostic] | None:
    """A compute domain that the worker claims, with the new number of nodes. One of 0 nodes grows by itself."""
    spec = section_at(domain, "spec")
    nodes = as_count(spec.get("numNodes"))
    if not (nodes and change.added_nodes and _claim_template_of(domain) in change.claim_templates):
        return None
    wanted = max(nodes + change.added_nodes, change.after.nodes)
    name = section_at(domain, "metadata").get("name")
    message = f"the {COMPUTE_DOMAIN} {name} goes from {nodes} to {wanted} nodes"
    note = codes.NODES_UPDATED.at("", message, "it counts the nodes of every replica of each worker that claims it")
    return domain | {"spec": spec | {"numNodes": wanted}}, note


def _counting_settings(document: Section, change: NodeChange, arguments: Arguments, phase: Phase) -> Iterator[str]:
    worker, spec = change.worker, section_at(document, "spec")
    for owner in (spec, worker.member, worker.container):
        for _, variable in (*entries_of(owner.get("env")), *entries_of(owner.get("envs"))):
            if _COUNTING_VARIABLE.search(name := str(variable.get("name"))):
                yield f"the variable {name}"
    script = json.dumps([worker.container.get("command"), worker.container.get("args")], default=str)
    yield from (f"the variable {name}" for name in re.findall(r"([A-Z_]+)=", script) if _COUNTING_VARIABLE.search(name))
    yield from (f"the flag {flag.spellings[0]}" for flag in _RANK_FLAGS if arguments.has(flag))
    if change.before.gpus_each != change.after.gpus_each:
        resources = (str(key) for amounts in amounts_of(worker) for key in amounts)
        yield from (f"the resource {key}" for key in resources if key != RDMA and _NETWORK_RESOURCE.search(key))
    for member in members_of(document):
        if found := re.search(rf"{phase}.engine.num.gpu", json.dumps(member.container, default=str)):
            yield f"{found[0]} of {member.name}"


def left_alone(document: Section, change: NodeChange, arguments: Arguments, phase: Phase) -> Iterator[Diagnostic]:
    """Warns of settings that may count GPUs or nodes, and whose new value only the user knows."""
    if settings := list(dict.fromkeys(_counting_settings(document, change, arguments, phase))):
        message = f"the worker now has {change.after.nodes} x {change.after.gpus_each} GPUs, and these did not change: "
        yield codes.DEPENDS_ON_GPUS.at(change.worker.path, message + ", ".join(settings), "update them by hand")


def domains_left_alone(change: NodeChange, domains: list[Section]) -> Iterator[Diagnostic]:
    """Warns of each claim whose compute domain is not among those of the file, or has counts that are variables."""
    counts = {_claim_template_of(domain): section_at(domain, "spec").get("numNodes", 0) for domain in domains}
    for template in change.claim_templates if change.after.nodes != change.before.nodes or change.is_templated else ():
        if template not in counts:
            cause = "which is not in this file"
        elif as_count(counts[template]) is None or (change.is_templated and as_count(counts[template])):
            cause = "whose nodes cannot be counted, since a count is a variable"
        else:
            continue
        message = f"each replica of the worker now has {change.after.nodes} nodes, and it claims {template}, {cause}"
        hint = f"if that is the channel of a {COMPUTE_DOMAIN}, update its numNodes"
        yield codes.DEPENDS_ON_GPUS.at(change.worker.path, message, hint)
