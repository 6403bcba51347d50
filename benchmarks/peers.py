"""The peers' settings. A peer's name lists its options, as in `Trainer, single, compiled`."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal


@dataclass(frozen=True)
class Peer:
    trl: bool = False
    batching: Literal["padded", "grouped", "single", "padding-free"] = "padded"
    passes: int = 1
    """A rank's micro-batches in a step, unless each holds a single example."""
    labelled_logits: bool = False
    compiled: Literal["blocks", "model"] | None = None
    liger: Literal["all", "loss"] | None = None
    layout: Literal["ddp", "fsdp", "tensor", "expert"] = "ddp"
    checkpointing: Literal["blocks", "selective", "offloaded"] | None = None
    optimizer: Literal["adamw", "8-bit", "muon", "lora+"] = "adamw"
    bf16_weights: bool = False
    base_bits: Literal[4, 8] | None = None
    keeps_memory: bool = False


OPTIONS = {
    "Trainer": {},
    "TRL": {"trl": True},
    "single": {"batching": "single"},
    "grouped": {"batching": "grouped", "passes": 4},
    "padding-free": {"batching": "padding-free"},
    "2 passes": {"passes": 2},
    "4 passes": {"passes": 4},
    "labelled logits": {"labelled_logits": True},
    "compiled": {"compiled": "blocks"},
    "torch_compile": {"compiled": "model"},
    "Liger": {"liger": "all"},
    "Liger loss": {"liger": "loss"},
    "FSDP2": {"layout": "fsdp"},
    "tensor": {"layout": "tensor"},
    "expert": {"layout": "expert"},
    "checkpointing": {"checkpointing": "blocks"},
    "selective checkpointing": {"checkpointing": "selective"},
    "offloaded checkpoints": {"checkpointing": "offloaded"},
    "8-bit AdamW": {"optimizer": "8-bit"},
    "Muon": {"optimizer": "muon"},
    "LoRA+": {"optimizer": "lora+"},
    "bf16 weights": {"bf16_weights": True},
    "4-bit base": {"base_bits": 4},
    "8-bit base": {"base_bits": 8},
    "kept memory": {"keeps_memory": True},
}
USUAL_PEERS = {
    "cpu": (
        "Trainer",
        "Trainer, grouped",
        "Trainer, padding-free, 4 passes",
        "Trainer, padding-free, 4 passes, labelled logits, kept memory",
        "Trainer, single",
        "Trainer, single, labelled logits",
        "Trainer, single, labelled logits, kept memory",
        "Trainer, single, labelled logits, kept memory, compiled",
        "Trainer, single, FSDP2",
        "TRL, single",
    ),
    "cuda": (
        "Trainer",
        "Trainer, grouped",
        "Trainer, padding-free",
        "Trainer, padding-free, compiled",
        "Trainer, padding-free, Liger",
        "Trainer, padding-free, Liger loss, compiled",
        "Trainer, padding-free, Liger, FSDP2",
        "TRL, padding-free, Liger",
        "TRL, padding-free, compiled",
    ),
}
TORCH_VARLEN = "torch_varlen"


def peer_named(name: str) -> Peer:
    peer = Peer()
    for option in map(str.strip, name.split(",")):
        if option not in OPTIONS:
            raise SystemExit(f"a peer has no option `{option}`. The options are: {', '.join(OPTIONS)}")
        peer = replace(peer, **OPTIONS[option])
    if peer.labelled_logits and (peer.trl or peer.liger):
        raise SystemExit(f"{name}: TRL and Liger have losses of their own, so they take no `labelled logits`")
    return peer


def obstacle(peer: Peer, ranks: int) -> str | None:
    """Why the peer cannot run here."""
    packages = {"trl": peer.trl, "datasets": peer.trl, "liger_kernel": peer.liger}
    if missing := [name for name, is_needed in packages.items() if is_needed and not find_spec(name)]:
        return f"{missing[0]} is not installed"
    return "it needs several ranks" if peer.layout != "ddp" and ranks == 1 else None


def packed_attention(device_type: str, precision: str) -> str:
    """The fastest exact attention here for a padding-free row. `sdpa` attends over the whole row, with a mask."""
    import torch
    from transformers import utils

    if device_type == "cpu" or precision != "bf16":
        return "sdpa"
    major, _ = torch.cuda.get_device_capability()
    is_usable = {
        "flash_attention_3": major == 9 and utils.is_flash_attn_3_available(),
        "flash_attention_4": major in (9, 10) and utils.is_flash_attn_4_available(),
        "flash_attention_2": utils.is_flash_attn_2_available(),
    }
    return next(filter(is_usable.get, is_usable), TORCH_VARLEN)
