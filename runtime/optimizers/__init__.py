"""The plan's optimizer. It updates each rank's local shards as plain tensors, so it works on any mesh."""

from collections.abc import Iterator, Mapping, Sequence
from typing import assert_never

import torch
from torch import nn

from shardplan.runtime.compat.torch import like
from shardplan.runtime.optimizers.adamw_8bit import adamw_8bit_update
from shardplan.runtime.optimizers.expansion import Expansion
from shardplan.runtime.optimizers.fused import fused_update
from shardplan.runtime.optimizers.muon import muon_update
from shardplan.runtime.optimizers.saved_scales import scales_key
from shardplan.runtime.optimizers.shard import Rates, TrainedShard
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.weights.random_init import seed_for
from shardplan.schemas.optimizers import AdamW, AdamW8bit, Muon, ParameterGroup, Sgd
from shardplan.schemas.plan import Plan


class ShardOptimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], plan: Plan, ranks: Ranks) -> None:
        self._plan, self._ranks = plan, ranks
        self._rate = plan.training.learning_rate
        self._steps = torch.zeros((), device="cpu", dtype=torch.float64)
        """Seeds the stochastic rounding."""
        planned = {each.name: each for each in plan.layout.parameters}
        self.shards: dict[str, TrainedShard] = {}
        for group in plan.parameter_groups:
            rule = group.updated_by(plan.training.optimizer)
            for name in filter(parameters.__contains__, group.parameters):
                box = planned[name].box(ranks.mesh, ranks.coordinates)
                self.shards[name] = TrainedShard(parameters[name], planned[name], box, rule)

    def set_learning_rate(self, rate: float) -> None:
        """A parameter group with a rate of its own keeps its ratio to this one."""
        self._rate = rate

    def _update(self, shards: Sequence[TrainedShard], group: ParameterGroup, expansion: Expansion) -> None:
        rule = group.updated_by(self._plan.training.optimizer)
        rates = Rates(self._rate * group.lr_ratio, group.weight_decay)
        match rule:
            case AdamW() | Sgd():
                fused_update(shards, rule, rates, expansion)
            case AdamW8bit():
                adamw_8bit_update(shards, rule, rates, expansion)
            case Muon():
                muon_update(shards, rule, group.transposed, rates, expansion, self._ranks)
            case _:
                assert_never(rule)

    @torch.no_grad()
    def step(self) -> None:
        """A collective. A parameter that has no gradient stays as it is."""
        training = self._plan.training
        expansion = Expansion(seed_for("rounding", training.seed, int(self._steps.add_(1))))
        for group in self._plan.parameter_groups:
            in_group = (self.shards[name] for name in group.parameters if name in self.shards)
            shards = [shard for shard in in_group if shard.parameter.grad is not None]
            self._update(shards, group, expansion)

    def zero_grad(self) -> None:
        for shard in self.shards.values():
            shard.parameter.grad = None

    def named_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The live state tensors, by their keys in a checkpoint. Values are sharded as their parameters are."""
        if self._plan.dtypes.storage == "bf16":
            yield "steps", self._steps
        for name, shard in self.shards.items():
            for tensor in shard.state_tensors:
                value = shard.state[tensor.name]
                if tensor.kind != "scales":
                    yield f"{tensor.name}/{name}", like(shard.parameter, value) if tensor.kind == "values" else value
                elif value.numel():
                    yield scales_key(tensor.name, name, shard.box), value
