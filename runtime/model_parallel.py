"""Applies the plan's tensor and expert styles."""

from transformers import PreTrainedConfig, PreTrainedModel

from shardplan.runtime.dispatch import Dispatch
from shardplan.runtime.ranks import Ranks
from shardplan.runtime.tensors import parameters_by_name, set_tensor
from shardplan.runtime.transformers_internals import cut_parameter, dispatch_experts, hook_module
from shardplan.schemas.base import Axis
from shardplan.schemas.layout import Layout
from shardplan.schemas.names import leaf_of, parent_of


def apply_tensor_styles(model: PreTrainedModel, layout: Layout, ranks: Ranks) -> None:
    if not layout.tensor_styles:
        return
    mesh, parameters = ranks.submesh(Axis.TENSOR), parameters_by_name(model)
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else PreTrainedConfig()
    for styled in layout.tensor_styles:
        if styled.name in parameters:
            cut_parameter(model.get_submodule(parent_of(styled.name)), leaf_of(styled.name), styled.style, mesh)
            continue
        module = model.get_submodule(styled.name)
        for name, _ in list(module.named_parameters(recurse=False)):
            cut_parameter(module, name, styled.style, mesh)
        hook_module(module, styled.style, mesh, config)
    # Each use of a tied weight was cut on its own.
    for tie in layout.ties:
        set_tensor(model, tie[1:], model.get_parameter(tie[0]))


def apply_expert_dispatch(model: PreTrainedModel, layout: Layout, ranks: Ranks) -> None:
    if layout.dispatched_experts:
        meshes = ranks.submesh(Axis.EXPERT), ranks.submesh(Axis.TENSOR)
        dispatch_experts(model, layout.dispatched_experts, *meshes, Dispatch)
