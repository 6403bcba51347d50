"""P-tuning. Hooks insert the virtual tokens and remove them before the head, so callers see only their own tokens."""

from typing import Any, NamedTuple

import torch
from peft import PromptTuningConfig
from torch import nn
from torch.nn.functional import gelu, linear, pad
from transformers import Cache

from shardplan.runtime.adapters.scheme import PeftForm, RuntimeScheme, Weights
from shardplan.runtime.tensors import linear_on_meta, on_meta
from shardplan.schemas.plan.adapters import ResolvedPTuning

_NAME = "prompt_encoder"
EXAMPLES_IN_ROW = "examples_in_row"
"""An optional argument of the model. Without it, a packed row's examples are counted on the device, with a wait."""
_PARTS = ("table", "first.weight", "first.bias", "second.weight", "second.bias")


def _prompt(table: torch.Tensor, *layers: torch.Tensor) -> torch.Tensor:
    first_weight, first_bias, second_weight, second_bias = layers
    return linear(gelu(linear(table, first_weight, first_bias), approximate="tanh"), second_weight, second_bias)


class _Places(NamedTuple):
    """Where in a row the caller's tokens are, and where the virtual ones."""

    real: torch.Tensor
    virtual: torch.Tensor


class _PromptEncoder(nn.Module):
    def __init__(self, settings: ResolvedPTuning) -> None:
        super().__init__()
        self._count = settings.virtual_tokens
        self.table = on_meta(settings.virtual_tokens, settings.embedding_dim)
        self.first = linear_on_meta(settings.embedding_dim, settings.bottleneck_dim, bias=True)
        self.second = linear_on_meta(settings.bottleneck_dim, settings.width, bias=True)
        self._places: _Places | None = None
        """Of this forward pass. None if the prompt is in the KV cache."""

    def forward(self) -> torch.Tensor:
        return _prompt(self.table, self.first.weight, self.first.bias, self.second.weight, self.second.bias)

    def insert_placeholders(self, model: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        options = {"input_ids": inputs[0], **options} if inputs else dict(options)
        prompts = options.pop(EXAMPLES_IN_ROW, None)
        ids, positions, mask = options["input_ids"], options.get("position_ids"), options.get("attention_mask")
        if mask is not None:
            options["attention_mask"] = pad(mask, (self._count, 0), value=1)
        if positions is not None:
            options["position_ids"] = positions + self._count
        if any(isinstance(value, Cache) and value.get_seq_length() for value in options.values()):
            self._places = None
            return inputs[1:], options
        order = torch.arange(ids.shape[1], device=ids.device)
        # In a packed row, each example gets a prompt.
        is_packed = positions is not None and positions.ndim == 2 and mask is None and len(ids) == 1
        starts = options["position_ids"][0] == self._count if is_packed else order == 0
        places = order + self._count * starts.cumsum(0)  # where each real token moves to
        prompts = (prompts or int(starts.sum())) if is_packed else 1
        is_virtual = starts.new_ones(len(order) + prompts * self._count).index_fill(0, places, False)
        self._places = _Places(places, torch.nonzero_static(is_virtual, size=prompts * self._count)[:, 0])
        options["input_ids"] = ids.new_zeros(len(ids), len(is_virtual)).index_copy(1, places, ids)
        if positions is not None:
            spread = positions.new_empty(*positions.shape[:-1], len(is_virtual))
            spread[..., self._places.virtual] = torch.arange(self._count, device=ids.device).repeat(prompts)
            options["position_ids"] = spread.index_copy(-1, places, options["position_ids"])
        return inputs[1:], options

    def fill_placeholders(self, embedding: nn.Module, inputs: object, embedded: torch.Tensor) -> torch.Tensor:
        if self._places is None:
            return embedded
        places = self._places.virtual
        prompts = self().to(embedded.dtype).repeat(len(embedded), len(places) // self._count, 1)
        return embedded.index_copy(1, places, prompts)

    def drop_prompt(self, head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        # Generation hands the head only the last position.
        if self._places is None or inputs[0].shape[1] != sum(map(len, self._places)):
            return inputs
        return (inputs[0].index_select(1, self._places.real), *inputs[1:])


class PTuningScheme(RuntimeScheme[ResolvedPTuning]):
    def attach(self, model: nn.Module) -> None:
        encoder = _PromptEncoder(self.settings)
        model.add_module(_NAME, encoder)
        model.register_forward_pre_hook(encoder.insert_placeholders, with_kwargs=True)
        model.get_submodule(self.settings.embedding).register_forward_hook(encoder.fill_placeholders)
        model.get_submodule(self.settings.head).register_forward_pre_hook(encoder.drop_prompt, prepend=True)

    def to_peft(self, model: nn.Module, weights: Weights) -> PeftForm:
        """The encoder's result is a constant, which is what prompt tuning stores."""
        config = PromptTuningConfig(num_virtual_tokens=self.settings.virtual_tokens, token_dim=self.settings.width)
        return PeftForm(config, {"prompt_embeddings": _prompt(*(weights[f"{_NAME}.{part}"] for part in _PARTS))})
