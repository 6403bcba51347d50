"""The bytes of weights, and of the slots for LoRA adapters, on one GPU."""

from collections.abc import Iterable

from shardplan.compiler.serving.engine_rules import AdapterSlots
from shardplan.compiler.serving.matrices import LocalMatrices
from shardplan.schemas.serving.shape import WeightFormat

_UNQUANTIZED_BITS = 16


def bits_of(matrices: LocalMatrices, loaded: WeightFormat | None, router_bits: int = _UNQUANTIZED_BITS) -> float:
    """`loaded` is the quantisation on the GPU: the checkpoint's, or one that the engine applies as it loads."""
    match matrices.role:
        case "router":
            return router_bits
        case "embedding" | "tower" | "plain":
            return _UNQUANTIZED_BITS
        case projection:
            stored = loaded.storage(projection) if loaded else None
            return stored.bits if stored else _UNQUANTIZED_BITS


def weight_bytes(local: Iterable[LocalMatrices], loaded: WeightFormat | None, router_bits: int) -> int:
    return round(sum(bits_of(each, loaded, router_bits) * each.parameters for each in local) / 8)


def _slot_rank(matrices: LocalMatrices, slots: AdapterSlots) -> int:
    if matrices.role in ("embedding", "head"):
        return slots.rank if slots.on_embeddings else 0
    return {"experts": slots.expert_rank, "tower": 0}.get(matrices.role, slots.rank)


def adapter_bytes(local: Iterable[LocalMatrices], slots: AdapterSlots | None, tensor_size: int) -> int:
    """A slot has a pair for every layer that the engine can adapt, whichever layers the adapter has."""
    if slots is None:
        return 0
    # Otherwise only the side that the layer itself shards is sharded.
    extra_shards = tensor_size if slots.fully_sharded else 1
    parameters = 0.0
    for each in local:
        is_one_pair = slots.fuses_experts if each.role == "experts" else slots.fuses_projections
        inputs = each.inputs * (tensor_size if each.role == "embedding" else 1)  # every GPU looks up every token
        a = (1 if is_one_pair else each.fused) * inputs / (extra_shards if each.sharded == "outputs" else 1)
        b = each.outputs / (extra_shards if each.sharded == "inputs" else 1)
        parameters += each.count * _slot_rank(each, slots) * (a + b)
    return round(slots.count * parameters * _UNQUANTIZED_BITS / 8)
