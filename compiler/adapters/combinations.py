"""Diagnostics about how adapters combine with each other and with the rest of the job."""

import math
from collections.abc import Iterator

from shardplan.compiler.adapters.merging import scheme_merge_errors
from shardplan.compiler.network import Network
from shardplan.compiler.parallel.tensor import TensorPlan
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.names import enclosing, generalize
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.adapters import AdapterFile, LowRank, Mergeable, NoAdapter, PTuning


def list_errors(spec: Spec) -> Iterator[Diagnostic]:
    if isinstance(spec.adapter, AdapterFile):
        message = "compile_plan reads no files, and the adapter is in one"
        yield codes.INVALID_VALUE.at("adapter.file", message, "call compile_spec, or write the adapter out")
    adapters = [adapter for _, adapter in spec.adapters]
    merges = any(isinstance(adapter, Mergeable) and adapter.merge for adapter in adapters)
    for index, (path, adapter) in enumerate(spec.adapters):
        earlier = adapters[:index]
        if any(type(other) is type(adapter) for other in earlier):
            yield codes.ADAPTER_CONFLICT.at(path, f"{adapter.scheme} is listed twice", "merge the two entries")
        elif isinstance(adapter, LowRank) and any(isinstance(other, LowRank) for other in earlier):
            yield codes.ADAPTER_CONFLICT.at(path, "a job takes one kind of LoRA", "keep one of the two entries")
        elif isinstance(adapter, NoAdapter):
            if len(adapters) > 1:
                message = "none means full fine-tuning, which cannot be combined with an adapter"
                yield codes.ADAPTER_CONFLICT.at(path, message, "remove it, or use scheme: selective")
        elif merges:
            yield from scheme_merge_errors(path, adapter.scheme)
        if isinstance(adapter, PTuning) and spec.train.router_loss:
            message = "the load-balancing loss has no share for virtual tokens"
            yield codes.ADAPTER_CONFLICT.at(path, message, "remove train.router_loss")


def unevenly_split(network: Network, tensor: TensorPlan) -> Iterator[Diagnostic]:
    """An error for a tied adapter weight whose layers tensor parallelism treats differently."""
    for weight in (each for each in network.weights if each.aliases and each.origin.base_name is None):
        ways = {
            (tensor.split_dim(name, len(weight.shape)), not enclosing(name, tensor.summed)) for name in weight.names
        }
        if len(ways) > 1:
            message = f"{generalize(weight.name)} is shared by layers with different tensor-parallel styles"
            yield codes.ADAPTER_LAYOUT.at("adapter", message, "use variant: canonical without weight_tying, or shard")
            return


def unadapted_experts(network: Network, graph: ModelGraph) -> Iterator[Diagnostic]:
    experts = {module.name for module in graph.modules if isinstance(module, Experts)}
    if not experts or not network.wrapped:
        return
    inside = [weight for weight in network.weights if enclosing(weight.name, experts)]
    if not any(weight.trainable for weight in inside):
        elements = sum(math.prod(weight.unpacked or weight.shape) for weight in inside)
        share = elements / sum(each.elements for each in graph.parameters)
        message = f"the adapter does not cover the routed experts, which are {share:.0%} of the weights"
        yield codes.EXPERTS_NOT_ADAPTED.at("adapter", message, "LoRA's mlp targets give each expert a pair")
