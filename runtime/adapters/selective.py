"""Selective tuning adds nothing: the plan already says which weights are trained."""

from torch import nn

from shardplan.runtime.adapters.scheme import RuntimeScheme
from shardplan.schemas.plan.adapters import ResolvedSelective


class SelectiveScheme(RuntimeScheme[ResolvedSelective]):
    def attach(self, model: nn.Module) -> None:
        pass
