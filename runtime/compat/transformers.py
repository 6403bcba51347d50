"""Every call into parts of transformers that it does not export. The parity tests cover each one."""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    Interleave,
    MergeModulelist,
    PermuteForRope,
    PrefixChange,
    Split,
    SplitModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.distributed.expert_parallel import EPImplementationInterface, apply_expert_parallelism
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES  # importing it registers the styles
from transformers.integrations import sdpa_attention
from transformers.integrations.moe import _grouped_linear

from shardplan.runtime.compat.torch import buffer_table
from shardplan.schemas.graph import StoredNames
from shardplan.schemas.plan.layout import TensorStyle


def build_from_config(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype
) -> PreTrainedModel:
    model: PreTrainedModel = model_class._from_config(config, dtype=dtype)
    return model


def build_on_meta(model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        return build_from_config(model_class, config, dtype)


def stays_fp32(model: PreTrainedModel, name: str) -> bool:
    return any(re.search(glob.replace("*", ".*"), name) for glob in model._keep_in_fp32_modules_strict or ())


def run_initializers(model: PreTrainedModel) -> None:
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()


def keep_every_layer(model: nn.Module) -> None:
    """Turns LayerDrop off: ranks that skip different layers would not meet in the same collectives."""
    for module in model.modules():
        if "layerdrop" in vars(module):
            vars(module)["layerdrop"] = 0.0


def mark_fsdp_managed(model: nn.Module) -> None:
    """Makes `generate` keep running on ranks that have finished, until all have."""
    vars(model)["_is_fsdp_managed_module"] = True


def swap_attention(model: PreTrainedModel, implementation: str) -> str:
    """Returns the previous implementation. `set_attn_implementation` would reread the model's source on each call."""
    config = model.config.get_text_config()
    previous: str = config._attn_implementation
    config._attn_implementation = implementation
    return previous


_passes_grouped_heads = sdpa_attention.use_gqa_in_sdpa


def _passes_grouped_bf16_heads(mask: torch.Tensor | None, key: torch.Tensor, value: torch.Tensor) -> bool:
    return key.dtype != torch.float32 and _passes_grouped_heads(mask, key, value)


@contextmanager
def repeating_fp32_heads() -> Iterator[None]:
    """Before torch 2.14, a GPU's SDPA stores all scores for grouped heads in fp32. transformers passes them so."""
    with patch.object(sdpa_attention, "use_gqa_in_sdpa", _passes_grouped_bf16_heads):
        yield


def eager_attention_of(module: nn.Module) -> Callable[..., tuple[torch.Tensor, torch.Tensor | None]]:
    """The eager attention function in the modelling file of the module's class, or of a base class."""
    files = (vars(sys.modules[cls.__module__]) for cls in type(module).__mro__)
    return next(names["eager_attention_forward"] for names in files if "eager_attention_forward" in names)  # type: ignore[no-any-return]


def shard_parameter(module: nn.Module, name: str, style: TensorStyle, mesh: DeviceMesh) -> None:
    ALL_PARALLEL_STYLES[style].shard_param(module, name, mesh)


def hook_module(module: nn.Module, style: TensorStyle, mesh: DeviceMesh, config: PreTrainedConfig) -> None:
    ALL_PARALLEL_STYLES[style].install_forward(module, mesh, config=config)
    if style.startswith(("rowwise", "embedding")):
        # The result is a view that autograd forbids changing, and some models add to it in place.
        module.register_forward_hook(lambda _module, _inputs, output: output.clone())


def dispatch_experts(
    model: nn.Module, names: Iterable[str], expert: DeviceMesh, tensor: DeviceMesh, dispatch: type
) -> None:
    """Shards each module's weights by expert, and runs it through a `dispatch(module, expert, tensor)`."""
    EPImplementationInterface.register("shardplan", dispatch)
    plan: dict[str, str] = {}
    for name in names:
        plan |= {inner: "grouped_gemm" for inner, _ in model.get_submodule(name).named_parameters(prefix=name)}
        plan[name] = "ep_dispatch_experts"
    apply_expert_parallelism(model, expert, tensor, plan, ep_implementation="shardplan")


def has_experts_interface(module: nn.Module) -> bool:
    """Whether the module takes (tokens, expert ids, weights). `use_experts_implementation` leaves these marks."""
    return hasattr(module, "is_transposed") and hasattr(type(module).forward, "__wrapped__")


def grouped_linear(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies the rows from `ends[i - 1]` to `ends[i]` by `weights[i]`, which is (outputs, inputs)."""
    if torch.compiler.is_compiling() and weights.dtype == torch.bfloat16:
        # transformers would ask the driver about the card, in the middle of the graph.
        return nn.functional.grouped_mm(rows.to(weights.dtype), weights.mT, offs=ends)
    return _grouped_linear(rows, weights, ends)


def looped_linear(rows: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """As `grouped_linear`, with one matmul for each expert. It takes any widths, and waits for the device."""
    result: torch.Tensor = torch.ops.transformers.grouped_mm_fallback(rows.to(weights.dtype), weights.mT, ends)
    return result


def activate_experts(experts: Any, rows: torch.Tensor) -> torch.Tensor:
    activated: torch.Tensor = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    return activated


def normalize_experts(experts: Any, rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return experts._apply_post_expert_norm(rows, chosen) if experts.has_post_expert_norm else rows


@dataclass
class Recipe:
    """How tensors on disk become one or more of the model's."""

    first_target: str
    converter: WeightConverter | None
    keys: dict[str, list[str]] = field(default_factory=dict)
    """The keys on disk, by the converter's pattern that they match."""

    @property
    def plain_key(self) -> str:
        """The key on disk of a tensor that needs no converter."""
        return self.keys[""][0]

    @property
    def stacks_experts(self) -> bool:
        """Whether the result stacks one key of each pattern for each expert, so that experts can be read one by one."""
        first, *rest = self.converter.operations if self.converter else [None]
        is_stack = isinstance(first, MergeModulelist) and first.dim == 0
        return is_stack and all(isinstance(step, Concatenate) and step.dim > 0 for step in rest)

    def convert(
        self, model: PreTrainedModel, read: Callable[[str], torch.Tensor], only: int | None = None
    ) -> dict[str, torch.Tensor]:
        assert self.converter is not None
        converter = deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys if only is None else keys[only : only + 1]:
                converter.add_tensor(self.first_target, key, pattern, partial(read, key))  # type: ignore[arg-type]
        converted = converter.convert(self.first_target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def find_recipes(model: nn.Module, keys: Iterable[str], targets: Collection[str]) -> dict[str, Recipe]:
    """Recipes by the name that `from_pretrained` would load into. Also records what `to_disk_layout` must undo."""
    if not isinstance(model, PreTrainedModel):
        return {key: Recipe(key, None, {"": [key]}) for key in keys if key in targets}
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known = dict.fromkeys(targets, True)
    recipes: dict[str, Recipe] = {}
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if target not in known and key in known:
            target, pattern = key, None
        if target not in known:
            continue
        converter = by_pattern[pattern] if pattern else None
        recipe = recipes.setdefault(target, Recipe(target, converter))
        recipe.keys.setdefault(pattern or "", []).append(key)
        outputs: Sequence[str] = converter.target_patterns if converter else ()
        for other in outputs[1:]:
            recipes[target.replace(outputs[0], other)] = recipe
    vars(model)["_weight_conversions"] = [each for each in transforms if each.was_used()]
    return recipes


_PLAIN_TRANSFORMS = (WeightConverter, WeightRenaming, PrefixChange)
_PLAIN_OPERATIONS = (Chunk, Concatenate, Interleave, MergeModulelist, PermuteForRope, Split, SplitModulelist, Transpose)


def stored_names(model: PreTrainedModel) -> StoredNames | None:
    """None if loading may renumber layers, or change how many elements a tensor has."""
    transforms = get_model_conversion_mapping(model)
    operations = (operation for each in transforms for operation in getattr(each, "operations", ()))
    if any(type(each) not in _PLAIN_TRANSFORMS for each in transforms):
        return None
    if any(type(each) not in _PLAIN_OPERATIONS for each in operations):
        return None
    patterns = tuple(dict.fromkeys(each.compiled_sources for each in transforms))
    return StoredNames(prefix=model.base_model_prefix, converted=patterns)


def unexplained_keys(model: nn.Module, missing: Iterable[str], unused: Iterable[str]) -> tuple[list[str], list[str]]:
    """The missing and the unused keys, except those that the model allows in its checkpoints."""
    keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unused))
    if isinstance(model, PreTrainedModel):
        model._adjust_missing_and_unexpected_keys(keys)  # type: ignore[arg-type]
    return sorted(keys.missing_keys), sorted(keys.unexpected_keys)


def forget_longest_example(model: nn.Module) -> None:
    """Resets dynamic rotary embeddings, which keep the frequencies of the longest example so far."""
    for module in model.modules():
        if "dynamic" in str(vars(module).get("rope_type")):
            for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
                setattr(module, name, module.original_max_seq_len)
                prefix = name.removesuffix("max_seq_len_cached")
                if f"{prefix}original_inv_freq" in buffer_table(module):
                    setattr(module, f"{prefix}inv_freq", module.get_buffer(f"{prefix}original_inv_freq"))


def to_disk_layout(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if not isinstance(model, PreTrainedModel):
        return dict(tensors)
    converted: dict[str, torch.Tensor] = revert_weight_conversion(model, dict(tensors))
    return converted
