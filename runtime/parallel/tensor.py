"""Applies the plan's tensor-parallel styles."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from shardplan.runtime.compat.collectives import group_name_of
from shardplan.runtime.compat.transformers import hook_module, shard_parameter
from shardplan.runtime.parallel.embedding import look_up_own_rows
from shardplan.runtime.parallel.local_linear import LocalLinear
from shardplan.runtime.parallel.partial_linear import PartialLinear
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.parallel.sequence import split_along_sequence
from shardplan.runtime.parallel.token_shares import TokenShares
from shardplan.runtime.tensors import parameters_by_name, set_tensor
from shardplan.schemas.mesh import Axis
from shardplan.schemas.names import enclosing, leaf_of, parent_of
from shardplan.schemas.plan.layout import Layout


def apply_tensor_styles(model: PreTrainedModel, layout: Layout, ranks: Ranks) -> None:
    if not layout.tensor_styles:
        return
    mesh = ranks.submesh(Axis.TENSOR)
    parameters = parameters_by_name(model)
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else PreTrainedConfig()
    shares = TokenShares(mesh.size(), mesh.get_local_rank(), group_name_of(mesh))
    scattering = layout.sequence.scattering if layout.sequence else set()
    for styled in layout.tensor_styles:
        if styled.name in parameters:
            shard_parameter(model.get_submodule(parent_of(styled.name)), leaf_of(styled.name), styled.style, mesh)
            continue
        module = model.get_submodule(styled.name)
        for name, _ in list(module.named_parameters(recurse=False)):
            shard_parameter(module, name, styled.style, mesh)
        unsharded = module.forward
        if styled.style == "embedding_rowwise":
            look_up_own_rows(module)
            continue
        if enclosing(styled.name, scattering) and styled.style != "local_params":
            # All that `mla_kv_a_proj` does is to sum a gradient, which stays partial here.
            if styled.style != "mla_kv_a_proj":
                partial = PartialLinear(module, styled.style, mesh, shares.rank, unsharded, unsharded, shares)
                module.forward = partial.forward
            continue
        hook_module(module, styled.style, mesh, config)
        if isinstance(module, nn.Linear) and styled.style.startswith(("colwise", "rowwise")):
            local = LocalLinear(module, styled.style, mesh, mesh.get_local_rank(), unsharded, module.forward)
            module.forward = local.forward  # type: ignore[method-assign]
    if layout.sequence:
        split_along_sequence(model, layout.sequence, shares, layout.by_stage(layout.sequence.blocks))
    # Each use of a tied weight was sharded on its own, which broke the tie.
    for tie in layout.ties:
        set_tensor(model, tie[1:], model.get_parameter(tie[0]))
