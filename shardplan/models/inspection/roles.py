"""Recognises what each module is, from its type, its shapes and its neighbours."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from torch import nn
from transformers import Conv1D, PreTrainedConfig

from shardplan.runtime.compat.transformers import has_experts_interface
from shardplan.schemas.graph.modules import Attention, Experts, Linear, Module, Plain, Role
from shardplan.schemas.names import enclosing, leaf_of, lineage, parent_of

PER_TOKEN_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")
_MIXER = re.compile(r"Mixer$|DeltaNet$|DeltaAttention$|ShortConv$|RecurrentBlock$|mLSTMLayer$|RG?LRU$", re.IGNORECASE)
_ATTENTION = re.compile(r"(Attention|Attn|MLA)\d*$")
# They choose which tokens or experts to use, and the choice passes no gradient back or is not to be adapted.
_CHOOSER = re.compile(r"Indexer$|Router$|Gating$|Gate$")
_OUTPUT_NAMES = {
    "o_proj",
    "o_b_proj",
    "out_proj",
    "c_proj",
    "dense",
    "out_lin",
    "attention_out",
    "output",
    "linear_out",
}
_SECOND_MLP_NAMES = {
    "down_proj",
    "c_proj",
    "fc2",
    "fc_out",
    "dense_4h_to_h",
    "w2",
    "lin2",
    "output_linear",
    "proj_down",
}
_FIRST_MLP_NAMES = {"gate_proj", "up_proj", "gate_up_proj", "c_fc", "fc1", "fc_in", "dense_h_to_4h", "w1", "w3", "lin1"}


def first_int(owner: object, *names: str) -> int | None:
    """The first of these attributes that is a positive integer. Model families name the same size differently."""
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def experts_per_token(config: PreTrainedConfig) -> int | None:
    return first_int(config, *PER_TOKEN_KEYS)


def _acts_as_linear(module: nn.Linear) -> bool:
    """Some subclasses are routers, or work on groups of inputs."""
    with suppress(Exception):
        return bool(module(module.weight.new_empty(3, module.in_features)).shape == (3, module.out_features))
    return False


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """The input and output widths of a linear layer. None for any other module."""
    if isinstance(module, Conv1D):
        return module.weight.shape[0], module.weight.shape[1]
    if isinstance(module, nn.Linear) and (type(module).forward is nn.Linear.forward or _acts_as_linear(module)):
        return module.in_features, module.out_features
    return None


def _attention(name: str, module: nn.Module, config: PreTrainedConfig) -> Attention | None:
    head_dim = first_int(module, "qk_head_dim", "head_dim", "head_size", "attention_head_size")
    value_dim = first_int(module, "v_head_dim") or head_dim
    output_layers = (_widths(child) for leaf, child in module.named_children() if leaf in _OUTPUT_NAMES)
    width = next((inputs for inputs, _ in filter(None, output_layers)), None)
    heads = (
        first_int(module, "num_heads", "num_attention_heads", "n_heads", "n_head")
        or (width // value_dim if width and value_dim else None)
        or first_int(config, "num_attention_heads")
    )
    if not heads:
        return None
    kv_heads = max(heads // (first_int(module, "num_key_value_groups") or 1), 1)
    return Attention(
        name=name,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim or (width or 0) // heads,
        value_dim=None if value_dim == head_dim else value_dim,
    )


def _experts(name: str, module: nn.Module, config: PreTrainedConfig, tied: Collection[nn.Parameter]) -> Experts | None:
    stacked = [parameter for parameter in module.parameters(recurse=False) if parameter.ndim == 3]
    if not stacked or "Expert" not in type(module).__name__:
        return None
    count = stacked[0].shape[0]
    is_standard = has_experts_interface(module) and first_int(module, "num_experts") == count
    splits_by_expert = all(each.shape[:1] == (count,) and each not in tied for each in module.parameters())
    return Experts(
        name=name,
        count=count,
        transposed=getattr(module, "is_transposed", False),
        per_token=experts_per_token(config) or 1,
        dispatchable=is_standard and splits_by_expert,
    )


def _role(
    name: str, inputs: int, outputs: int, modules: Mapping[str, nn.Module], blocks: Collection[str]
) -> Role | None:
    block = enclosing(name, blocks)
    if block is None:
        return None
    inside = [type(modules[each]).__name__ for each in lineage(parent_of(name)) if len(each) >= len(block)]
    leaf = leaf_of(name)
    if any(map(_CHOOSER.search, inside)) or leaf in ("gate", "router") or outputs == 1:
        return None
    if any(map(_MIXER.search, inside)):
        # Fused kernels read the other weights directly, so an adapter on them would be skipped on a GPU.
        return Role.MIXER if leaf.startswith("in_proj") or leaf in ("q_proj", "k_proj", "v_proj") else None
    if leaf == "out_proj" and hasattr(modules[parent_of(name)], "D"):  # a Mamba mixer whose class is not named so
        return None
    if any(map(_ATTENTION.search, inside)):
        return Role.ATTENTION_DENSE if leaf in _OUTPUT_NAMES else Role.ATTENTION_QKV
    if leaf in _FIRST_MLP_NAMES or leaf in _SECOND_MLP_NAMES:
        return Role.MLP_FC1 if leaf in _FIRST_MLP_NAMES else Role.MLP_FC2
    if inputs == outputs:
        return None
    return Role.MLP_FC1 if inputs < outputs else Role.MLP_FC2


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def describe_module(
    name: str,
    modules: Mapping[str, nn.Module],
    blocks: Collection[str],
    config: PreTrainedConfig,
    tied: Collection[nn.Parameter],
) -> Module:
    module = modules[name]
    kind = type(module).__name__
    if widths := _widths(module):
        inputs, outputs = widths
        role = _role(name, inputs, outputs, modules, blocks)
        return Linear(name=name, inputs=inputs, outputs=outputs, transposed=isinstance(module, Conv1D), role=role)
    if type(module).forward is nn.Module.forward:
        return Plain(kind="container", name=name)
    if isinstance(module, nn.Embedding):
        return Plain(kind="embedding", name=name)
    if _ATTENTION.search(kind) and (attention := _attention(name, module, config)):
        return attention
    return _experts(name, module, config, tied) or Plain(kind="norm" if is_norm(module) else "other", name=name)
