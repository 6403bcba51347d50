"""Finds out how a fused projection orders its query, key and value rows."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from transformers import PreTrainedModel

from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Linear, Role
from shardplan.schemas.graph.probe import RowOrder
from shardplan.schemas.names import parent_of

_QUERY, _KEY, _VALUE = range(3)


def _rows_that_matter(model: PreTrainedModel, layer: str, row: Sequence[int]) -> torch.Tensor:
    """Which of the layer's outputs at the first token change the last token's logits."""
    outputs: list[torch.Tensor] = []
    with model.get_submodule(layer).register_forward_hook(lambda _, __, output: outputs.append(output)):
        logits = model(input_ids=torch.tensor([row]), use_cache=False).logits
    (gradient,) = torch.autograd.grad(logits[0, -1].square().sum(), outputs[0])
    size = gradient.flatten(0, -2)[0].abs()
    return size > 1e-7 * size.max()


def fused_qkv_order(model: PreTrainedModel, graph: ModelGraph, row: Sequence[int]) -> RowOrder | None:
    """The first token attends only to itself, so its query never matters, and its key matters only to later tokens."""
    layers = [each.name for each in graph.modules if isinstance(each, Linear) and each.role == Role.ATTENTION_QKV]
    if not layers or parent_of(layers[0]) in map(parent_of, layers[1:]):
        return None
    with suppress(Exception):  # a model's own code may raise anything
        keys_and_values = _rows_that_matter(model, layers[0], row)
        values = _rows_that_matter(model, layers[0], row[:1])
        kinds = keys_and_values.int() + values.int()
        runs = kinds.unique_consecutive().tolist()
        if runs == [_QUERY, _KEY, _VALUE] * (len(runs) // 3):
            return "stacked" if len(runs) == 3 else "grouped"
    return None
