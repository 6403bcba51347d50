"""LoRA on a diffusion model's UNet. Each layer has a pair of its own size."""

from dataclasses import replace

from shardplan.compiler.adapters.lora import attach_lora
from shardplan.compiler.adapters.request import Request
from shardplan.compiler.network import Network
from shardplan.compiler.results import Checked
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.adapters import ResolvedLora
from shardplan.schemas.spec.adapters import Lora, LowRank, SdLora


def _renamed(network: Network) -> Network:
    adapter = ResolvedLora(**network.adapters[-1].fields_except("scheme"), scheme="sdlora")
    report = Decision(**network.decisions[-1].fields_except("subject"), subject="sdlora")
    return replace(network, adapters=(*network.adapters[:-1], adapter), decisions=(*network.decisions[:-1], report))


def attach_sdlora(network: Network, adapter: SdLora, request: Request) -> Checked[Network]:
    lora = Lora(**adapter.model_dump(include=set(LowRank.model_fields)), alpha=adapter.network_alpha or None)
    return attach_lora(network, lora, request).map(_renamed)
