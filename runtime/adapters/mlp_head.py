"""The scoring head. With it, the model's `logits` are the scores at each position."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS
from transformers import PreTrainedModel

from shardplan.runtime.adapters.peft_tensors import to_peft_tensors
from shardplan.runtime.adapters.scheme import PeftForm, RuntimeScheme, Weights
from shardplan.runtime.compat.transformers import build_on_meta
from shardplan.schemas.plan.adapters import ResolvedMlpHead

SCORE = "score"
SCORE_WEIGHT = f"{SCORE}.weight"


class _Score(nn.Linear):
    _scores: torch.Tensor | None = None

    def before_head(self, head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        """Computes the scores. The LM head still runs, on one token, because its FSDP unit expects a call."""
        self._scores = self(inputs[0].to(self.weight.dtype))
        return (inputs[0][:, -1:].detach(), *inputs[1:])

    def after_head(self, head: nn.Module, inputs: object, logits: torch.Tensor) -> torch.Tensor | None:
        return self._scores

    def run_model(self, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        """Returns the scores as `logits`, without any scale or cap that the model applies to its logits."""
        output = forward(*inputs, **options)
        output.logits, self._scores = self._scores, None
        return output


def matching_classifier(model: nn.Module) -> str | None:
    """The name of transformers' class with the same decoder, and a bare `score` matrix on it."""
    if not isinstance(model, PreTrainedModel) or type(model.config) not in CLASSIFIERS:
        return None
    classifier_class: Any = CLASSIFIERS[type(model.config)]
    classifier = build_on_meta(classifier_class, model.config, torch.float32)
    own = [name for name, _ in classifier.named_parameters() if not name.startswith(f"{model.base_model_prefix}.")]
    return type(classifier).__name__ if own == [SCORE_WEIGHT] else None


class MlpHeadScheme(RuntimeScheme[ResolvedMlpHead]):
    def attach(self, model: nn.Module) -> None:
        score = _Score(self.settings.width, self.settings.out_features, bias=False, device="meta")
        model.add_module(SCORE, score)
        head = model.get_submodule(self.settings.head)
        head.register_forward_pre_hook(score.before_head)
        head.register_forward_hook(score.after_head)
        model.forward = partial(score.run_model, model.forward)

    def to_peft(self, model: nn.Module, weights: Weights) -> PeftForm | None:
        return PeftForm(None, to_peft_tensors(self.settings, weights)) if matching_classifier(model) else None
