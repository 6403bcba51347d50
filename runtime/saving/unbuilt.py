"""The source's tensors that transformers does not build, such as a multi-token head, as an export keeps them."""

import re
from collections.abc import Iterator

import torch
from torch import nn

from shardplan.files.weight_headers import bad_weights
from shardplan.runtime.tensors import TORCH_DTYPES, slices
from shardplan.runtime.weights.files import WeightFiles
from shardplan.runtime.weights.pretrained import unbuilt_in
from shardplan.runtime.weights.vocabulary import extended_part
from shardplan.schemas.origins import Extended
from shardplan.schemas.plan import Plan

# A quantised model also stores scales for its activations and its KV cache, which a dequantised one has no use for.
_ACTIVATION_SCALE = re.compile(r"[._](input|output|activation|q|k|v|kv|prob)_scale(_inv|_ub)?$")
_NAMED_FOR_TOKENS = re.compile(r"emb|head|wte|vocab")


def _has_a_row_for_each_token(key: str, tensor: torch.Tensor, plan: Plan) -> bool:
    """Whether it goes with a vocabulary that the plan extends."""
    parameters = plan.layout.parameters
    stored_rows = {each.origin.stored_rows for each in parameters if isinstance(each.origin, Extended)}
    if tensor.ndim not in (1, 2) or len(tensor) not in stored_rows:
        return False
    is_also_a_width = any(len(tensor) in (each.unpacked or each.shape) for each in parameters)
    return not is_also_a_width or _NAMED_FOR_TOKENS.search(key) is not None


def _extended(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """New rows start as those of the model's own matrices do. Integers have no useful mean, and get zeros."""
    if not tensor.is_floating_point():
        return torch.cat([tensor, tensor.new_zeros(size - len(tensor), *tensor.shape[1:])])
    new_box = (range(len(tensor), size), *map(range, tensor.shape[1:]))
    new_rows = extended_part(lambda box: tensor[slices(box)].float(), tuple(tensor.shape), new_box)
    return torch.cat([tensor, new_rows.to(tensor.dtype)])


def unbuilt_tensors(model: nn.Module, plan: Plan) -> Iterator[tuple[str, torch.Tensor]]:
    """One at a time, under their names in the source."""
    unbuilt = unbuilt_in(model)
    if unbuilt is None:
        return
    files = WeightFiles.of(plan.model, unbuilt.base)
    if missing := set(unbuilt.keys) - files.keys():
        raise bad_weights(f"the weight files no longer hold {min(missing)}", "restore them, and export again")
    for key in unbuilt.keys:
        if plan.model.quantization and _ACTIVATION_SCALE.search(key):
            continue
        tensor = files.read(key)
        if key in files.scales:
            tensor = tensor.to(TORCH_DTYPES[plan.dtypes.compute])
        if _has_a_row_for_each_token(key, tensor, plan):
            tensor = _extended(tensor, plan.model.vocab_size)
        yield key, tensor
