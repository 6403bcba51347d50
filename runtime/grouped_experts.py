"""Runs fused experts as grouped matmuls, on one copy of each token for each expert that it is routed to."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import embedding_bag, pad

from shardplan.runtime.compat.transformers import activate_experts, grouped_linear, looped_linear, normalize_experts
from shardplan.schemas.plan.forward import ExpertMatmul

Move = Callable[[torch.Tensor], torch.Tensor]
ByExpert = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Multiplies rows that are sorted by expert, each by its expert's matrix of (outputs, inputs)."""
EXPERT_MATMULS = {"grouped": grouped_linear, "looped": looped_linear}


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, there: Move, back: Move) -> torch.Tensor:
        ctx.back = back
        return there(values.detach())

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.back(upstream), None, None


def moved(values: torch.Tensor, there: Move, back: Move) -> torch.Tensor:
    """Applies the linear map `there`, whose transpose `back` gives the gradient. No tensor is saved for that."""
    result: torch.Tensor = _Moved.apply(values, there, back)  # type: ignore[no-untyped-call]
    return result


class TokenCopies:
    """Copies tokens to rows, and sums rows back to tokens in a fixed order, so that runs are deterministic."""

    def __init__(self, token_of_row: torch.Tensor, tokens: int) -> None:
        self._token_of_row = token_of_row
        in_order, self._rows_by_token = token_of_row.sort(stable=True)
        self._starts = torch.searchsorted(in_order, torch.arange(tokens, device=in_order.device))

    def _copy(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.index_select(0, self._token_of_row)

    def _add_up(self, rows: torch.Tensor) -> torch.Tensor:
        return embedding_bag(self._rows_by_token, rows.contiguous(), self._starts, mode="sum")

    def spread(self, tokens: torch.Tensor) -> torch.Tensor:
        return moved(tokens, self._copy, self._add_up)

    def collect(self, rows: torch.Tensor) -> torch.Tensor:
        return moved(rows, self._add_up, self._copy)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _padded(
    chosen: torch.Tensor, order: torch.Tensor, weights: torch.Tensor, expert_ids: torch.Tensor, multiple: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Pads each expert's rows to a multiple, with copies of the first token at a weight of zero."""
    padding = expert_ids.repeat_interleave(-chosen.bincount(minlength=len(expert_ids)) % multiple)
    chosen, places = torch.cat([chosen, padding]).sort(stable=True)
    return chosen, pad(order, (0, len(padding)))[places], pad(weights, (0, 0, 0, len(padding)))[places]


def _bias_of_rows(biases: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling() and biases.requires_grad:
        # Compiled, an index's gradient is summed with atomic additions: in bf16, and in no fixed order.
        is_chosen = chosen[:, None] == torch.arange(len(biases), device=chosen.device)
        return is_chosen.to(biases.dtype) @ biases
    return biases[chosen]


@dataclass(frozen=True)
class GroupedExperts:
    """The forward pass of an experts module that follows transformers' standard."""

    experts: Any
    matmul: ExpertMatmul = "grouped"
    row_multiple: int = 1
    update: Callable[[str, torch.Tensor, ByExpert], torch.Tensor | None] = lambda *_: None
    """Returns what an adapter adds to a matrix's output, given the matrix's name and its input."""

    def _project(self, name: str, rows: torch.Tensor, chosen: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        experts = self.experts
        weights = getattr(experts, name)
        by_expert = partial(EXPERT_MATMULS[self.matmul], ends=ends)
        matrices = weights.mT if experts.is_transposed else weights
        if isinstance(matrices, torch.Tensor):
            result = by_expert(rows, matrices)
        else:  # quantised, as `PackedMatrices`
            result = matrices.applied_to(rows, by_expert)
        if experts.has_bias:
            result = result + _bias_of_rows(getattr(experts, f"{name}_bias"), chosen)
        extra = self.update(name, rows, by_expert)
        return result if extra is None else result + extra

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        choices: int | None = None,
    ) -> torch.Tensor:
        """Under expert parallelism, only the `choices` lowest indices name local experts. The others are skipped."""
        experts = self.experts
        chosen, order = (each[:choices] for each in top_k_index.flatten().sort(stable=True))
        expert_ids = torch.arange(experts.num_experts, device=chosen.device)
        weights = top_k_weights.reshape(-1, 1).index_select(0, order)
        if self.row_multiple > 1:
            chosen, order, weights = _padded(chosen, order, weights, expert_ids, self.row_multiple)
        ends = torch.searchsorted(chosen, expert_ids, right=True).int()
        copies = TokenCopies(order // top_k_index.shape[-1], len(hidden_states))
        first = "gate_up_proj" if experts.has_gate else "up_proj"
        rows = activate_experts(experts, self._project(first, copies.spread(hidden_states), chosen, ends))
        if experts.has_bias or experts.has_post_expert_norm:
            rows = normalize_experts(experts, self._project("down_proj", rows, chosen, ends), chosen)
            rows = rows * weights.to(rows.dtype)
        else:
            # Weighting the input of the last matmul means that its output is not saved for the backward pass.
            rows = self._project("down_proj", rows * weights.to(rows.dtype), chosen, ends)
        return copies.collect(rows).to(hidden_states.dtype)


def group_experts(model: nn.Module, names: Iterable[str], matmul: ExpertMatmul, row_multiple: int = 1) -> None:
    for experts in map(model.get_submodule, names):
        # A method, and not a callable object, so that compiled blocks share their code.
        experts.forward = GroupedExperts(experts, matmul, row_multiple).forward
