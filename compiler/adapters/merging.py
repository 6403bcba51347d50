"""Which adapters can be merged into their model. The rules take only what both a spec and a plan can give."""

from collections.abc import Iterable, Iterator, Sequence

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.spec.adapters import PositionStrategy

MERGEABLE_SCHEMES = frozenset({"lora", "qlora", "ia3", "selective", "mlp_head"})


def scheme_merge_errors(path: str, scheme: str) -> Iterator[Diagnostic]:
    if scheme not in MERGEABLE_SCHEMES:
        yield codes.ADAPTER_CONFLICT.at(path, f"{scheme} cannot be merged into the model", "remove merge")


def lora_merge_errors(
    path: str, position_strategy: PositionStrategy | None, targets: Iterable[str], ties: Iterable[Sequence[str]]
) -> Iterator[Diagnostic]:
    """`ties` has the names of each shared weight, from before or after LoRA moved it into `base_layer`."""
    if position_strategy:
        message = "positions become biases, which the base model may lack"
        yield codes.ADAPTER_CONFLICT.at(f"{path}.merge", message, "remove merge")
    tied = {parent_of(name).removesuffix(".base_layer") for tie in ties for name in tie}
    if found := next((target for target in targets if target in tied), None):
        message = f"{found} shares its weight with another layer, which merging would change too"
        yield codes.ADAPTER_CONFLICT.at(f"{path}.merge", message, f"remove merge, or add exclude: [{leaf_of(found)}]")
