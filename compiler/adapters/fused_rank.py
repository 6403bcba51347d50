"""The note that LoRA on a fused layer is exported at a higher rank. peft has one pair for a layer, not for a part."""

from collections.abc import Iterator, Sequence

from shardplan.compiler.adapters.request import Request
from shardplan.compiler.adapters.targets import ROLE_TARGETS, Target, resolve_targets
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.names import generalize, leaf_of
from shardplan.schemas.plan.adapters import FusedLayer
from shardplan.schemas.spec.adapters import Lora, QLora


def _same_targets_by_name(lora: Lora | QLora, targets: Sequence[Target], request: Request) -> tuple[str, ...] | None:
    """The shortest names that select exactly these layers. A fused layer that is named gets one pair."""
    parts = list(dict.fromkeys(tuple(generalize(target.name).split(".")) for target in targets))
    for length in range(1, max(map(len, parts)) + 1):
        names = tuple(dict.fromkeys(".".join(each[-length:]) for each in parts))
        renamed = type(lora)(**lora.fields_except("targets"), targets=names)
        is_plain = not any(name in ROLE_TARGETS or name.startswith("*") for name in names)
        if is_plain and resolve_targets(renamed, request).value_or(()) == tuple(targets):
            return names
    return None


def fused_rank_notes(
    lora: Lora | QLora, split: Sequence[FusedLayer], targets: Sequence[Target], request: Request
) -> Iterator[Diagnostic]:
    if not split or lora.merge:
        return
    widest = max(split, key=lambda layer: len(layer.widths))
    parts = len(widest.widths)
    rank = parts * lora.rank
    message = (
        f"{leaf_of(widest.name)} fuses {parts} projections with a pair of rank {lora.rank} each, "
        f"so the peft export has rank {rank}, and serving engines limit the rank"
    )
    hint = f"serve it with a --max-lora-rank of at least {rank}"
    if names := _same_targets_by_name(lora, targets, request):
        hint += f", or set targets: [{', '.join(names)}] for one pair of rank {lora.rank} on each layer"
    yield codes.FUSED_RANK.at(request.path, message, hint)
