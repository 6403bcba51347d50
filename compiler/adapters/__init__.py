"""Attaches the spec's adapters to the graph. A scheme is a file here and a case in `_attach`."""

from typing import assert_never

from returns.result import Failure, Success

from shardplan.compiler.adapters.bottleneck import attach_bottleneck
from shardplan.compiler.adapters.combinations import list_errors
from shardplan.compiler.adapters.ia3 import attach_ia3
from shardplan.compiler.adapters.lora import attach_lora
from shardplan.compiler.adapters.mlp_head import IMPLIED, attach_mlp_head
from shardplan.compiler.adapters.ptuning import attach_ptuning
from shardplan.compiler.adapters.qlora import attach_qlora
from shardplan.compiler.adapters.request import Request
from shardplan.compiler.adapters.sdlora import attach_sdlora
from shardplan.compiler.adapters.selective import attach_selective
from shardplan.compiler.network import Network, base_network
from shardplan.compiler.results import Checked, errors_of, unless
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.objectives import Reward
from shardplan.schemas.precision import POLICIES
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.adapters import (
    Adapter,
    Bottleneck,
    Ia3,
    Lora,
    LowRank,
    MlpHead,
    NoAdapter,
    PTuning,
    QLora,
    SdLora,
    Selective,
)


def _attach(network: Network, adapter: Adapter, request: Request) -> Checked[Network]:
    match adapter:
        case Lora():
            return attach_lora(network, adapter, request)
        case QLora():
            return attach_qlora(network, adapter, request)
        case Ia3():
            return attach_ia3(network, request)
        case PTuning():
            return attach_ptuning(network, adapter, request)
        case Bottleneck():
            return attach_bottleneck(network, adapter, request)
        case MlpHead():
            return attach_mlp_head(network, adapter, request)
        case Selective():
            return attach_selective(network, adapter, request)
        case SdLora():
            return attach_sdlora(network, adapter, request)
        case NoAdapter():
            return Success(network)
        case _:
            assert_never(adapter)


def is_full_fine_tuning(spec: Spec) -> bool:
    return all(isinstance(adapter, NoAdapter) for _, adapter in spec.adapters)


def virtual_tokens(spec: Spec) -> int:
    """The positions that come before every example."""
    return sum(adapter.virtual_tokens for _, adapter in spec.adapters if isinstance(adapter, PTuning))


def _attach_order(adapter: Adapter) -> tuple[bool, str]:
    """The order in the spec is ignored. LoRA is first, since it renames the layers that the others act on."""
    return not isinstance(adapter, LowRank), str(adapter.scheme)


def _with_reward_head(spec: Spec) -> tuple[tuple[str, Adapter], ...]:
    """A reward model has a scoring head, whether or not the spec lists one."""
    if isinstance(spec.objective, Reward) and not any(isinstance(each, MlpHead) for _, each in spec.adapters):
        starts = (each.init_from for _, each in spec.adapters if not isinstance(each, NoAdapter) and each.init_from)
        return (*spec.adapters, (IMPLIED, MlpHead(scheme="mlp_head", init_from=next(starts, None))))
    return spec.adapters


def attach_adapters(spec: Spec, graph: ModelGraph) -> Checked[Network]:
    network = base_network(graph, spec.model, trainable=is_full_fine_tuning(spec))
    errors: Diagnostics = tuple(list_errors(spec))
    four_bit = graph.quantization.four_bit if graph.quantization and spec.model.init == "pretrained" else None
    for path, adapter in sorted(_with_reward_head(spec), key=lambda entry: _attach_order(entry[1])):
        if not isinstance(adapter, NoAdapter):
            request = Request(adapter, path, graph, spec.degrees, POLICIES[spec.precision].compute, four_bit)
            no_such_layers = tuple(request.layer_errors())
            attached = Failure(no_such_layers) if no_such_layers else _attach(network, adapter, request)
            errors += errors_of(attached)
            network = attached.value_or(network)
    return unless(errors, network)
