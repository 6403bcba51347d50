"""Selective tuning adds nothing: the plan already says which weights are trained."""

from torch import nn

from shardplan.runtime.adapters.scheme import Scheme, Tensors, Weights
from shardplan.schemas.plan.adapters import ResolvedSelective


class Selective(Scheme[ResolvedSelective]):
    def attach(self, model: nn.Module) -> None:
        pass

    def from_peft(self, stored: Weights) -> Tensors:
        """peft stores its `modules_to_save` and biases under their own names."""
        return {name: stored[name] for name in self.settings.weights if name in stored}
