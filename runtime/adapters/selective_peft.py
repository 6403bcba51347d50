"""Adds the model's own trained weights to the peft form of LoRA or IA3.

Whole modules become `modules_to_save`. Any other weight is stored under its name in peft's model, and peft loads it
over the base model's, as it does a bias.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from peft import IA3Config, LoraConfig
from torch import nn
from transformers import PreTrainedModel

from shardplan.runtime.adapters.scheme import PeftForm, Weights
from shardplan.runtime.tensors import names_by_parameter, parameters_by_name, persistent_buffers
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.adapters import (
    ResolvedAdapter,
    ResolvedIa3,
    ResolvedLora,
    ResolvedSelective,
    ResolvedTokenRows,
)

_BASE_LAYER = ".base_layer"
_TIED_HEAD = "lm_head"
"""peft knows a head that it can tie by this name."""


def _wrappers(adapters: Sequence[ResolvedAdapter], config: LoraConfig | IA3Config) -> dict[str, str]:
    """The modules that only peft wraps, each with the path from the wrapper to the original."""
    wrappers: dict[str, str] = {}
    for adapter in adapters:
        if isinstance(adapter, ResolvedLora):
            matrices = Counter(map(parent_of, adapter.experts))
            wrappers |= {experts: _BASE_LAYER * count for experts, count in matrices.items()}
        elif isinstance(adapter, ResolvedIa3):
            wrappers |= {layer.name: _BASE_LAYER for layer in adapter.layers}
        elif isinstance(adapter, ResolvedTokenRows) and getattr(config, "trainable_token_indices", None):
            wrappers |= {matrix.module: f".token_adapter{_BASE_LAYER}" for matrix in adapter.matrices}
    return wrappers


def _whole_modules(model: nn.Module, trained: Collection[str], wrapped: Collection[str]) -> Iterator[str]:
    """The innermost modules whose whole state is trained, and that peft can replace with a copy."""
    modules = dict(model.named_modules(remove_duplicate=False))
    # peft takes a name for every module whose name ends so.
    endings = {name.split(".", count)[-1] for name in modules for count in range(1, name.count(".") + 1)}
    for name in dict.fromkeys(map(parent_of, trained)):
        module = modules[name]
        if not name or name in wrapped or name.endswith(_BASE_LAYER) or name in endings:
            continue
        is_container = isinstance(module, nn.ParameterList | nn.ParameterDict) or any(True for _ in module.children())
        is_trained = all(f"{name}.{leaf}" in trained for leaf in parameters_by_name(module))
        if is_trained and not is_container and not persistent_buffers(module):
            yield name


def _can_stay_tied(model: nn.Module, modules: Collection[str], config: LoraConfig | IA3Config) -> bool:
    """Whether these are an embedding and a plain head, the one tie that peft keeps between its copies."""
    if not isinstance(config, LoraConfig) or config.task_type == "SEQ_CLS" or not isinstance(model, PreTrainedModel):
        return False
    if len(modules) != 2 or _TIED_HEAD not in modules:
        return False
    head = model.get_submodule(_TIED_HEAD)
    (embedding,) = (model.get_submodule(name) for name in modules if name != _TIED_HEAD)
    is_plain = type(head).forward is nn.Linear.forward and head.bias is None
    return is_plain and embedding is model.get_input_embeddings()


def _bias_setting(model: nn.Module, adapters: Sequence[ResolvedAdapter], trained: Collection[str]) -> str:
    lora = next(adapter for adapter in adapters if isinstance(adapter, ResolvedLora))
    biases = {name for name in parameters_by_name(model) if leaf_of(name) == "bias"}
    trained_biases = biases.intersection(trained)
    if not trained_biases:
        return "none"
    if trained_biases == biases:
        return "all"
    of_adapted = biases.intersection(f"{module}{_BASE_LAYER}.bias" for module in lora.modules)
    return "lora_only" if trained_biases == of_adapted else "none"


def with_base_weights(
    form: PeftForm, model: nn.Module, adapters: Sequence[ResolvedAdapter], weights: Weights
) -> PeftForm | None:
    """None for a method that peft stores no base weights with, and for diffusers' form of LoRA."""
    config = form.config
    if not isinstance(config, LoraConfig | IA3Config) or any(adapter.scheme == "sdlora" for adapter in adapters):
        return None
    selective = next(adapter for adapter in adapters if isinstance(adapter, ResolvedSelective))
    names = names_by_parameter(model)
    every_name = {name: names[model.get_parameter(name)] for name in selective.weights}
    trained = {alias: weights[name] for name, aliases in every_name.items() for alias in aliases}
    wrappers = _wrappers(adapters, config)

    copied = set(_whole_modules(model, trained, wrappers))
    for tie in (set(map(parent_of, aliases)) for aliases in every_name.values() if len(aliases) > 1):
        if tie <= copied and _can_stay_tied(model, tie, config):
            vars(config)["ensure_weight_tying"] = True
        else:
            copied -= tie
    config.modules_to_save = [*sorted(copied), *(config.modules_to_save or ())] or None
    if isinstance(config, LoraConfig):
        vars(config)["bias"] = _bias_setting(model, adapters, trained)

    tensors = dict(form.tensors)
    for name, weight in trained.items():
        module = parent_of(name)
        tensors[f"{module}{wrappers[module]}.{leaf_of(name)}" if module in wrappers else name] = weight
    return PeftForm(config, tensors)
