"""Token rows: small trained tables that stand in for some rows of a frozen embedding and head.

Hooks replace those tokens' results, so the large matrices stay as they are and get no gradient.
"""

import copy
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import linear

from shardplan.runtime.adapters.scheme import RuntimeScheme, Weights
from shardplan.runtime.tensors import on_meta
from shardplan.schemas.names import leaf_of
from shardplan.schemas.plan.adapters import TOKEN_ROWS, ResolvedTokenRows, TokenMatrix


@dataclass(frozen=True)
class HeadRows:
    """The trained rows that stand in for some of a head's."""

    weight: torch.Tensor
    ids: tuple[int, ...]
    id_tensor: torch.Tensor

    def within(self, tokens: range) -> tuple[slice, torch.Tensor]:
        """Which of the rows belong to these tokens, and the places of those rows among the tokens."""
        rows = slice(bisect_left(self.ids, tokens.start), bisect_left(self.ids, tokens.stop))
        return rows, self.id_tensor[rows] - tokens.start


class _Lookup:
    """An embedding's own forward pass on another table, which keeps any scale that the embedding applies."""

    def __init__(self, embedding: Any, ids: tuple[int, ...]) -> None:
        # Copied before sharding changes the module's class and its forward.
        self._stand_in = copy.copy(embedding)
        padding = embedding.padding_idx
        self._stand_in.padding_idx = ids.index(padding) if padding in ids else None

    def __call__(self, table: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        stand_in = copy.copy(self._stand_in)
        vars(stand_in)["weight"] = table
        embedded: torch.Tensor = type(stand_in).forward(stand_in, places)
        return embedded


class _TokenRows(nn.Module):
    id_tensor: torch.Tensor

    def __init__(self, settings: ResolvedTokenRows) -> None:
        super().__init__()
        self._ids = settings.ids
        self._tables = {matrix.role: leaf_of(matrix.rows) for matrix in settings.matrices}
        self.register_buffer("id_tensor", torch.tensor(settings.ids, device="cpu"), persistent=False)

    def stand_in_for(self, layer: Any, matrix: TokenMatrix) -> None:
        self.register_parameter(leaf_of(matrix.rows), on_meta(len(self._ids), layer.weight.shape[1]))
        # First, so that other adapters' hooks, such as p-tuning's, act on the result.
        if matrix.role == "embedding":
            self._lookup = _Lookup(layer, self._ids)
            layer.register_forward_hook(self._replace_embeddings, prepend=True)
        else:
            layer.register_forward_hook(self._replace_logits, prepend=True)

    def head_rows(self) -> HeadRows | None:
        if "head" not in self._tables:
            return None
        return HeadRows(getattr(self, self._tables["head"]), self._ids, self.id_tensor)

    def _replace_embeddings(
        self, embedding: nn.Module, inputs: tuple[torch.Tensor, ...], embedded: torch.Tensor
    ) -> torch.Tensor:
        tokens = inputs[0].contiguous()
        ids = self.id_tensor.to(tokens.device)
        places = torch.searchsorted(ids, tokens).clamp(max=len(ids) - 1)
        table = getattr(self, self._tables["embedding"]).to(embedded.device)
        trained = self._lookup(table, places).to(embedded.dtype)
        return torch.where((ids[places] == tokens)[..., None], trained, embedded)

    def _replace_logits(self, head: Any, inputs: tuple[torch.Tensor, ...], logits: object) -> object:
        if not isinstance(logits, torch.Tensor):  # the chunked loss ran in the head's place, and used `head_rows`
            return logits
        ids = self.id_tensor.to(logits.device)
        table = getattr(self, self._tables["head"]).to(logits)
        bias = head.bias.full_tensor() if isinstance(head.bias, DTensor) else head.bias
        columns = linear(inputs[0].to(logits), table, None if bias is None else bias[ids].to(logits))
        return logits.index_copy(-1, ids, columns)


def head_rows_of(model: nn.Module) -> HeadRows | None:
    """Call it inside the model's forward pass, while FSDP has the rows gathered."""
    rows = getattr(model, TOKEN_ROWS, None)
    return rows.head_rows() if isinstance(rows, _TokenRows) else None


class TokenRowsScheme(RuntimeScheme[ResolvedTokenRows]):
    def attach(self, model: nn.Module) -> None:
        rows = _TokenRows(self.settings)
        for matrix in self.settings.matrices:
            rows.stand_in_for(model.get_submodule(matrix.module), matrix)
        model.add_module(TOKEN_ROWS, rows)

    def merged(self, model: nn.Module, name: str, base: torch.Tensor, weights: Weights) -> torch.Tensor:
        for matrix in self.settings.matrices:
            if matrix.base_name == name:
                return base.index_copy(0, torch.tensor(self.settings.ids), weights[matrix.rows].to(base.dtype))
        return base
