"""Expert parallelism. A token goes once to each rank that has any of its experts, and comes back as their sum."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import PreTrainedModel

from shardplan.runtime.compat.torch import compile_with_fallback
from shardplan.runtime.compat.transformers import dispatch_experts
from shardplan.runtime.grouped_experts import TokenCopies, moved
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.schemas.mesh import Axis
from shardplan.schemas.plan.layout import Layout


def _exchange(rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> torch.Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
    return arrived


class Dispatch:
    """Replaces the forward pass of an experts module whose weights are sharded by expert."""

    def __init__(self, experts: Any, expert: DeviceMesh, tensor: DeviceMesh) -> None:
        self._experts = experts
        self._run = self._experts.local_forward = experts.forward
        self._local_experts = int(vars(experts)["num_experts"])
        self._group, self._tensor = expert.get_group(), tensor
        self.expert_count = self._local_experts * expert.size()

    def _run_local(
        self, tokens: torch.Tensor, index: torch.Tensor, weights: torch.Tensor, choices: int
    ) -> torch.Tensor:
        if choices:
            # A single token would be compiled apart.
            run = self._experts.local_forward if len(tokens) > 1 else self._run
            result: torch.Tensor = run(tokens, index, weights, choices)
            return result
        # A row of zeros keeps this rank in the collectives of the backward pass.
        zeros = tokens.sum(0, keepdim=True), index.sum(0, keepdim=True), weights.sum(0, keepdim=True)
        nothing: torch.Tensor = self._run(*zeros)[:0]
        return nothing

    def _dispatch(self, tokens: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        group, local_experts = self._group, self._local_experts
        owners = index // local_experts
        # (ranks, tokens): how many of each token's experts are on each rank.
        choices = index.new_zeros(group.size(), len(index)).scatter_add_(0, owners.T, torch.ones_like(owners.T))
        # For each rank: how many tokens go to it, and how many expert choices they make there.
        leaving = torch.stack([choices.count_nonzero(dim=1), choices.sum(dim=1)], dim=1)
        arriving = _exchange(leaving, [1] * group.size(), [1] * group.size(), group)
        # The only synchronisation with the host.
        sent, _, received, received_choices = torch.cat([leaving, arriving], dim=1).T.tolist()
        rank, token = torch.nonzero_static(choices, size=sum(sent)).unbind(dim=1)
        there = partial(_exchange, sent=sent, received=received, group=group)
        back = partial(_exchange, sent=received, received=sent, group=group)
        copies = TokenCopies(token, len(tokens))
        result = self._run_local(
            moved(copies.spread(tokens), there, back),
            # An expert on another rank gets an index past the last local one.
            there(torch.where(owners[token] == rank[:, None], index[token] % local_experts, local_experts)),
            moved(copies.spread(weights), there, back),
            sum(received_choices),
        )
        return copies.collect(moved(result, back, there))

    def __call__(self, tokens: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        mesh = self._tensor
        if mesh.size() == 1:
            return self._dispatch(tokens, index.long(), weights)
        # The ranks of a tensor group have the same tokens, so each sends only its share.
        replicated = (DTensor.from_local(each, mesh, [Replicate()]) for each in (tokens, index.long(), weights))
        share = self._dispatch(*(each.redistribute(placements=[Shard(0)]).to_local() for each in replicated))
        stride = (tokens.shape[1], 1)
        whole = DTensor.from_local(share, mesh, [Shard(0)], shape=tokens.shape, stride=stride).full_tensor()
        return whole.clone()  # changing a view in place would drop FSDP's hook


def apply_expert_dispatch(model: PreTrainedModel, layout: Layout, ranks: Ranks) -> None:
    if layout.dispatched_experts:
        meshes = ranks.submesh(Axis.EXPERT), ranks.submesh(Axis.TENSOR)
        dispatch_experts(model, layout.dispatched_experts, *meshes, Dispatch)
        for experts in map(model.get_submodule, layout.dispatched_experts):
            # How many rows go where is known only from the data, so a compiled block stops here.
            experts.forward = torch.compiler.disable(experts.forward)


def compile_local_experts(experts: Any) -> None:
    """Compiles what a dispatched module does between the two exchanges."""
    experts.local_forward = compile_with_fallback(experts.local_forward)


@contextmanager
def routing_evenly() -> Iterator[None]:
    """For a test that every rank must take part in: dispatch ignores the router's choices, and uses all experts."""
    send = Dispatch.__call__

    def send_evenly(self: Dispatch, tokens: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        in_turn = torch.arange(index.numel(), device=index.device).view_as(index) % self.expert_count
        return send(self, tokens, in_turn, weights)

    with patch.object(Dispatch, "__call__", send_evenly):
        yield
