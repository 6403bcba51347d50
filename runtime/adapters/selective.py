"""Selective tuning adds nothing: the plan already says which weights are trained."""

from torch import nn

from shardplan.runtime.adapters.scheme import Scheme
from shardplan.schemas.plan.adapters import ResolvedSelective


class Selective(Scheme[ResolvedSelective]):
    def attach(self, model: nn.Module) -> None:
        pass
