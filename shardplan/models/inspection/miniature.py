"""A small, runnable copy of a model, with weights that make every part of it matter."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel

from shardplan.models.inspection.shrink import TOKENS, Size, shrink_config
from shardplan.models.inspection.structure import find_blocks
from shardplan.runtime.compat.transformers import build_from_config
from shardplan.runtime.weights.random_init import seeded
from shardplan.schemas.diagnostic import in_brief
from shardplan.schemas.names import generalize, leaf_of

_MOST_PARAMETERS = 150_000_000


def _kinds_of_weights(model: torch.nn.Module) -> set[str]:
    """The weights' names without layer numbers. A weight that is tied to an earlier one is a kind of its own."""
    first_names = dict(model.named_parameters())
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    return {generalize(name) + ("" if name in first_names else " as a tie") for name in names}


def _layers_needed(model: PreTrainedModel) -> int:
    """The fewest leading layers that include every kind of block, by its weights and by its per-layer settings."""
    modules = dict(model.named_modules())
    config = model.config.get_text_config()
    depth = getattr(config, "num_hidden_layers", 0)
    per_layer = [values for values in config.to_dict().values() if isinstance(values, list) and len(values) == depth]
    # A list with many different values, such as a width that grows with depth, does not tell kinds apart.
    per_kind = [values for values in per_layer if len(set(map(str, values))) <= 4]
    first_of_kind: dict[object, int] = {}
    for block in find_blocks(modules):
        if not leaf_of(block).isdigit():
            continue
        index = int(leaf_of(block))
        settings = tuple(str(values[index]) for values in per_kind) if index < depth else ()
        kind = (generalize(block), frozenset(_kinds_of_weights(modules[block])), settings)
        first_of_kind.setdefault(kind, index)
    return max(first_of_kind.values(), default=0) + 1


@torch.no_grad()
def _randomize_weights(model: PreTrainedModel) -> None:
    """Usual initial weights are small or zero, which hides a leak between examples or a wrong gradient."""
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=0.7 * max(parameter.shape[-2:]) ** -0.5)
        else:
            # Norms at full strength saturate some models' attention, which then amplifies rounding.
            parameter.mul_(0.6).add_(torch.randn_like(parameter), alpha=0.1)


def _build(original: PreTrainedModel, config: Mapping[str, Any]) -> PreTrainedModel:
    def build() -> PreTrainedModel:
        return build_from_config(type(original), type(original.config).from_dict(dict(config)), torch.float32)

    with torch.device("meta"):
        on_meta = build()
    if missing := _kinds_of_weights(original) - _kinds_of_weights(on_meta):
        raise ValueError(f"shrinking loses {min(missing)}")
    if on_meta.num_parameters() > _MOST_PARAMETERS:
        raise ValueError(f"shrinking leaves {on_meta.num_parameters():,} parameters")
    with seeded(0):
        model = build()
        _randomize_weights(model)
    with torch.no_grad():
        model(input_ids=torch.tensor([TOKENS[:12]]), use_cache=False)
    return model


def _configs(original: PreTrainedModel, size: Size) -> Iterator[dict[str, Any]]:
    """Shrunken configs to try, smallest first. Some models fix sizes within a head, or refer to layers by number."""
    needed = max(_layers_needed(original), size.fewest_layers)
    for layers, head_divisor in ((needed, 4), (needed, 1), (3 * needed, 4), (3 * needed, 1), (None, 4), (None, 1)):
        yield shrink_config(original.config.to_dict(), replace(size, layers=layers, head_divisor=head_divisor))


def build_miniature(original: PreTrainedModel, size: Size, **overrides: object) -> PreTrainedModel:
    """In fp32 on the CPU, and the same on every call. Raises ValueError if no shrunken config runs."""
    problems = []
    for config in _configs(original, size):
        try:
            return _build(original, config | overrides)
        except Exception as error:  # a model's own code may raise anything
            problems.append(f"{type(error).__name__}: {in_brief(error)}")
    raise ValueError(problems[1])  # the most telling: few layers, and heads of the original size
