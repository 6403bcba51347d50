"""How the Trainer gets the optimizers and the kinds of recomputation that shardplan has."""

from functools import partial

import torch
from peft.optimizers import create_loraplus_optimizer
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from benchmarks.peers import Peer
from benchmarks.work import LEARNING_RATE, LORA_PLUS_RATIO

_ATTENTION_KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")


class _MuonAndAdamW(torch.optim.Optimizer):
    """The Trainer has no Muon, and takes one optimizer."""

    def __init__(self, model: torch.nn.Module) -> None:
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        hidden = [trained.pop(name) for name in list(trained) if ".layers." in name and trained[name].ndim == 2]
        self._parts = (
            torch.optim.Muon(hidden, LEARNING_RATE, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(trained.values(), LEARNING_RATE, weight_decay=0, fused=True),
        )
        super().__init__([*hidden, *trained.values()], {"lr": LEARNING_RATE})

    def step(self, closure=None) -> None:
        for part in self._parts:
            part.step()


def own_optimizer(peer: Peer, model: torch.nn.Module) -> torch.optim.Optimizer | None:
    """None if the Trainer builds it."""
    if peer.optimizer == "lora+":
        return create_loraplus_optimizer(
            model, torch.optim.AdamW, lr=LEARNING_RATE, loraplus_lr_ratio=LORA_PLUS_RATIO, fused=True
        )
    return _MuonAndAdamW(model) if peer.optimizer == "muon" else None


def saving_arguments(peer: Peer) -> dict:
    options = {"use_reentrant": False}
    if peer.checkpointing == "selective":
        kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        kept += [getattr(torch.ops.aten, f"_scaled_dot_product_{name}").default for name in _ATTENTION_KERNELS]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)
    if peer.checkpointing == "offloaded":
        options["offload"] = True
    return {
        "optim": "adamw_bnb_8bit" if peer.optimizer == "8-bit" else "adamw_torch_fused",
        "activation_checkpointing": peer.checkpointing is not None,
        "activation_checkpointing_kwargs": options,
    }
