"""Records the structure of any module. Its forward pass is the caller's, so nothing is probed."""

from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardplan.models.inspection.architecture import unbuildable
from shardplan.models.inspection.roles import describe_module
from shardplan.models.inspection.structure import find_blocks, max_positions
from shardplan.runtime.tensors import names_by_parameter
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.families import OwnModule
from shardplan.schemas.graph.modules import Module, Parameter, Plain
from shardplan.schemas.names import leaf_of, parent_of


def _parameter(parameter: nn.Parameter, names: list[str]) -> Parameter:
    if isinstance(parameter, nn.UninitializedParameter):
        raise unbuildable(f"{names[0]} has no shape yet", "run the module once, or give its lazy layers their sizes")
    if not parameter.is_floating_point():
        raise unbuildable(f"{names[0]} is a parameter of {parameter.dtype}", "register it as a buffer")
    return Parameter(
        name=names[0], shape=tuple(parameter.shape), aliases=tuple(names[1:]), fixed=not parameter.requires_grad
    )


def _is_never_called(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """torch's attention reads the weights of its output layer directly."""
    return isinstance(modules[parent_of(name)], nn.MultiheadAttention)


def record_module(module: nn.Module) -> ModelGraph:
    """Only blocks can be FSDP units: without a probe, no other part is known to be called before it is read."""
    modules = dict(module.named_modules())
    names = names_by_parameter(module)
    if not any(parameter.requires_grad for parameter in names):
        raise unbuildable(f"{type(module).__name__} has no trainable parameters", "pass the module to be trained")
    if wrapped := next((name for name in modules if leaf_of(name) == "_orig_mod"), None):
        message = (
            f"{parent_of(wrapped) or 'the module'} is wrapped by torch.compile, which would rename its saved weights"
        )
        raise unbuildable(message, "pass the plain module, and call .compile() on its blocks after apply_plan")
    tied = {parameter for parameter, its_names in names.items() if len(its_names) > 1}
    blocks = dict.fromkeys(find_blocks(modules, containers=(nn.ModuleList, nn.Sequential)))
    known = module if isinstance(module, PreTrainedModel) else None
    config = known.config.get_text_config() if known else PreTrainedConfig()
    embedding_rows = [each.num_embeddings for each in modules.values() if isinstance(each, nn.Embedding)]

    def describe(name: str) -> Module:
        if _is_never_called(name, modules):
            return Plain(kind="container", name=name)
        return describe_module(name, modules, blocks, config, tied)

    return ModelGraph(
        architecture=type(module).__name__,
        config=known.config.to_json_string() if known else "{}",
        family=OwnModule(vocab_size=max(embedding_rows, default=1)),
        max_positions=max_positions(config),
        blocks=tuple(blocks),
        modules=tuple(describe(name) for name in modules if name),
        parameters=tuple(_parameter(parameter, its_names) for parameter, its_names in names.items()),
    )
