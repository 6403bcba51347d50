"""Records the structure of a diffusers UNet."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from shardplan.models.inspection.architecture import unbuildable
from shardplan.schemas.graph import ModelGraph, StoredNames
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.graph.modules import Linear, Module, Parameter, Plain, Role
from shardplan.schemas.names import enclosing

_ROLES = {
    **dict.fromkeys((".to_q", ".to_k", ".to_v"), Role.ATTENTION_QKV),
    ".to_out.0": Role.ATTENTION_DENSE,
    ".ff.net.0.proj": Role.MLP_FC1,
    ".ff.net.2": Role.MLP_FC2,
}
_STAGES = ("down_blocks", "mid_block", "up_blocks")
_OTHER_INPUTS = ("class_embed_type", "num_class_embeds", "encoder_hid_dim", "time_cond_proj_dim")


def require_text_to_image(config: Mapping[str, Any]) -> None:
    if config["_class_name"] != "UNet2DConditionModel":
        raise unbuildable(f"{config['_class_name']} is not a text-to-image UNet", "use a Stable Diffusion pipeline")
    others = [key for key in _OTHER_INPUTS if config.get(key)]
    if config.get("addition_embed_type") not in (None, "text_time"):
        others.append("addition_embed_type")
    if config.get("in_channels", 4) != config.get("out_channels", 4):
        others.append("in_channels")
    if others:
        message = f"the UNet needs more than an image and its caption: see {others[0]} in its config"
        raise unbuildable(message, "use a text-to-image pipeline")


def _blocks(modules: Mapping[str, nn.Module], kind: str) -> list[str]:
    """The modules of that class, in the order that they run."""
    names = [name for name, module in modules.items() if type(module).__name__ == kind]
    return sorted(names, key=lambda name: _STAGES.index(name.partition(".")[0]))


def _describe(name: str, module: nn.Module, transformer_blocks: set[str]) -> Module:
    if not isinstance(module, nn.Linear):
        return Plain(kind="container" if type(module).forward is nn.Module.forward else "other", name=name)
    roles = (role for end, role in _ROLES.items() if name.endswith(end) and enclosing(name, transformer_blocks))
    return Linear(name=name, inputs=module.in_features, outputs=module.out_features, role=next(roles, None))


def record_unet(unet: nn.Module, config: str) -> ModelGraph:
    modules = dict(unet.named_modules())
    transformer_blocks = _blocks(modules, "BasicTransformerBlock")
    side = json.loads(config).get("sample_size")
    return ModelGraph(
        architecture=type(unet).__name__,
        config=config,
        stored_names=StoredNames(),
        family=DiffusionUNet(latent_side=side if isinstance(side, int) else 64),
        # Transformer blocks come first, so that an adapter's `layers` counts them.
        blocks=(*transformer_blocks, *_blocks(modules, "ResnetBlock2D")),
        modules=tuple(_describe(name, module, set(transformer_blocks)) for name, module in modules.items() if name),
        parameters=tuple(Parameter(name=name, shape=tuple(each.shape)) for name, each in unet.named_parameters()),
    )
