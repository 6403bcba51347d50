"""Bottleneck adapters. They are not linear, so peft has no form of them and they cannot be merged."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import silu

from shardplan.runtime.adapters.positions import Position
from shardplan.runtime.adapters.scheme import RuntimeScheme
from shardplan.runtime.tensors import linear_on_meta, local_shard
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.adapters import ResolvedBottleneck


class _BottleneckLayer(nn.Module):
    def __init__(self, width: int, settings: ResolvedBottleneck) -> None:
        super().__init__()
        self._strategy, self._norm_position = settings.position_strategy, settings.norm_position
        inputs = 2 * width if self._strategy in ("concat", "mlpconcat") else width
        self.down = linear_on_meta(inputs, settings.rank)
        self.up = linear_on_meta(settings.rank, width)
        self.dropout = nn.Dropout(settings.dropout)
        if self._norm_position:
            self.norm = nn.LayerNorm(inputs if self._norm_position == "pre" else width, device="meta")
        if self._strategy:
            self.position = Position(width, self._strategy)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.to(self.down.weight.dtype)
        if self._strategy == "add":
            hidden = hidden + self.position()
        elif self._strategy in ("concat", "mlpconcat"):
            hidden = torch.cat([hidden, self.position().expand_as(hidden)], dim=-1)
        hidden = self.up(silu(self.down(self.norm(hidden) if self._norm_position == "pre" else hidden)))
        if self._norm_position == "post":
            hidden = self.norm(hidden)
        update: torch.Tensor = self.dropout(hidden + self.position() if self._strategy == "biasadd" else hidden)
        return update

    def add_to_output(self, site: nn.Module, inputs: object, output: Any) -> Any:
        hidden, *rest = output if isinstance(output, tuple) else (output,)
        bias = getattr(site, "bias", None)
        # The adapter comes before the layer's bias.
        adapted = hidden + self(hidden - local_shard(bias) if isinstance(bias, torch.Tensor) else hidden)
        return (adapted, *rest) if isinstance(output, tuple) else adapted


class BottleneckScheme(RuntimeScheme[ResolvedBottleneck]):
    def attach(self, model: nn.Module) -> None:
        for site in self.settings.sites:
            adapter = _BottleneckLayer(site.width, self.settings)
            model.get_submodule(parent_of(site.name)).add_module(leaf_of(site.name), adapter)
            model.get_submodule(site.after).register_forward_hook(adapter.add_to_output)
