"""Records a model's structure. It needs no forward pass, so the model can be on the meta device."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardplan.models.inspection.architecture import unbuildable
from shardplan.models.inspection.roles import describe_module, first_int
from shardplan.runtime.compat.transformers import stored_names
from shardplan.runtime.tensors import names_by_parameter
from shardplan.schemas.base import Rule
from shardplan.schemas.graph import DeclaredPlans, ModelGraph, Quantization
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.modules import Module, Parameter
from shardplan.schemas.names import enclosing, leaf_of, lineage, parent_of

_PREDICTS_TOKENS = re.compile(r"LM|Generation")
_OTHER_MODALITY = re.compile(r"vision|visual|image|video|audio|speech|vq")


def max_positions(config: PreTrainedConfig) -> int | None:
    return first_int(config.get_text_config(), "max_position_embeddings", "max_seq_len", "max_target_positions")


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _name_of(modules: Mapping[str, nn.Module], find: Callable[[], nn.Module | None]) -> str | None:
    with suppress(NotImplementedError):
        wanted = find()
        return next((name for name, module in modules.items() if module is wanted), None)
    return None


def _towers(model: PreTrainedModel, modules: Mapping[str, nn.Module], text_parts: Sequence[str | None]) -> list[str]:
    """The outermost modules that only other modalities use, such as a vision encoder."""
    config = model.config
    foreign = [getattr(config, key) for key in config.sub_configs if _OTHER_MODALITY.search(key)]
    if not foreign:
        return []
    decoder = _name_of(modules, model.get_decoder) if config.get_text_config() is not config else None
    leads_to_text = {ancestor for part in (*text_parts, decoder) if part for ancestor in lineage(part)}
    towers: list[str] = []
    for name, module in modules.items():
        if name in leads_to_text or enclosing(name, towers) or not _has_weights(module):
            continue
        is_beside_decoder = decoder and enclosing(name, [decoder, *filter(None, text_parts)]) is None
        if is_beside_decoder or any(each is not None and vars(module).get("config") is each for each in foreign):
            towers.append(name)
    return towers


def find_blocks(
    modules: Mapping[str, nn.Module], towers: Sequence[str] = (), containers: tuple[type, ...] = (nn.ModuleList,)
) -> list[str]:
    """The outermost members of module lists that have weights in layers of their own."""
    blocks: dict[str, None] = {}
    for name, module in modules.items():
        is_member = name and isinstance(modules[parent_of(name)], containers)
        if not is_member or type(module).forward is nn.Module.forward or enclosing(name, blocks):
            continue
        if not enclosing(name, towers) and any(map(_has_weights, module.children())):
            blocks[name] = None
    return list(blocks)


def _final_norm(described: Sequence[Module], blocks: Sequence[str]) -> str | None:
    beside_blocks = {parent_of(parent_of(block)) for block in blocks[-1:]}
    norms = [each.name for each in described if each.kind == "norm" and parent_of(each.name) in beside_blocks]
    return next((name for name in reversed(norms) if "emb" not in leaf_of(name)), None)


def _parameters(names: Mapping[nn.Parameter, list[str]], stays_fp32: Callable[[str], bool]) -> Iterator[Parameter]:
    for parameter, (name, *aliases) in names.items():
        if not parameter.is_floating_point():
            raise unbuildable(f"{name} is a parameter of {parameter.dtype}", "use the model's bf16 checkpoint")
        yield Parameter(
            name=name,
            shape=tuple(parameter.shape),
            aliases=tuple(aliases),
            keep_fp32=parameter.dtype == torch.float32 or stays_fp32(name),
            fixed=not parameter.requires_grad,
        )


def _rules(plan: Mapping[str, str] | None) -> tuple[Rule, ...]:
    return tuple(Rule(pattern=pattern, value=value) for pattern, value in (plan or {}).items())


def _rescales_past(config: PreTrainedConfig) -> int | None:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for settings in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        if settings.get("rope_type") == "longrope":
            return int(settings["original_max_position_embeddings"])
        if settings.get("rope_type") == "dynamic":
            return max_positions(config)
    return None


def find_quantization(config: str, side_file: str | None) -> Quantization | None:
    content = json.loads(config)
    sections = (content, content.get("text_config") or {})
    keys = ("quantization_config", "compression_config")
    settings = next((section[key] for section in sections for key in keys if section.get(key)), None)
    if side_file is not None and (algorithm := json.loads(side_file).get("quantization", {}).get("quant_algo")):
        return Quantization(method=f"ModelOpt {algorithm}")
    if not settings:
        return None
    return Quantization(
        method=str(settings.get("quant_method", "an unnamed method")), block=settings.get("weight_block_size")
    )


def record_structure(model: PreTrainedModel, config: str, stays_fp32: Callable[[str], bool]) -> ModelGraph:
    """`model` must be built in bf16, so that a weight in fp32 is one that the model keeps in fp32."""
    modules = dict(model.named_modules())
    text_config = model.config.get_text_config()
    names = names_by_parameter(model)
    tied = {parameter for parameter, its_names in names.items() if len(its_names) > 1}
    embedding = _name_of(modules, model.get_input_embeddings)
    head = _name_of(modules, model.get_output_embeddings)
    towers = _towers(model, modules, (embedding, head))
    blocks = dict.fromkeys(find_blocks(modules, towers))
    described = tuple(describe_module(name, modules, blocks, text_config, tied) for name in modules if name)
    vocab_size = first_int(text_config, "vocab_size")
    if vocab_size is None:
        raise unbuildable("the config has no vocab_size")
    return ModelGraph(
        architecture=type(model).__name__,
        config=config,
        saved_from=next((name for name in model.config.architectures or () if not _PREDICTS_TOKENS.search(name)), None),
        family=LanguageModel(vocab_size=vocab_size),
        max_positions=max_positions(model.config),
        rescales_past=_rescales_past(model.config),
        drops_layers=any(vars(each).get("layerdrop") for name, each in modules.items() if not enclosing(name, towers)),
        stored_names=stored_names(model),
        embedding=embedding,
        final_norm=_final_norm(described, list(blocks)),
        head=head,
        blocks=tuple(blocks),
        towers=tuple(towers),
        declared=DeclaredPlans(units=_rules(model.fsdp_plan), tensor=_rules(model.tp_plan)),
        modules=described,
        parameters=tuple(_parameters(names, stays_fp32)),
    )
