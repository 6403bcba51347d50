"""The parts of a case that differ for a diffusion model: its miniature, its examples and how it is loaded."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from shardplan.data.examples import StepBatch
from shardplan.runtime.building.unet import build_unet, diffusers, quiet_diffusers
from shardplan.runtime.weights.random_init import seeded
from shardplan.schemas.graph.sources import PIPELINE_INDEX, UNET_CONFIG, UNET_WEIGHTS
from shardplan.schemas.plan import Plan
from shardplan.training.objectives.diffusion import Noised, noised_batch

_SIDE, _WIDTH, _SIZE_WIDTH, _SIZE_NUMBERS = 4, 16, 2, 6


def save_miniature_unet(plan: Plan, folder: Path) -> nn.Module:
    """Saves a small UNet with the same kinds of blocks, one layer deep."""
    config = json.loads(plan.model.config)
    stages = len(config.get("block_out_channels", range(4)))
    config |= {
        "sample_size": _SIDE,
        "block_out_channels": [_WIDTH] * stages,
        "layers_per_block": 1,
        "transformer_layers_per_block": 1,
        "reverse_transformer_layers_per_block": None,
        "norm_num_groups": 2,
        "attention_head_dim": 2,
        "cross_attention_dim": _WIDTH,
        "addition_time_embed_dim": _SIZE_WIDTH,
        "projection_class_embeddings_input_dim": _WIDTH + _SIZE_NUMBERS * _SIZE_WIDTH,
    }
    with seeded(0):
        unet = build_unet(config)
    (folder / UNET_CONFIG).parent.mkdir(parents=True, exist_ok=True)
    (folder / PIPELINE_INDEX).write_text("{}")
    (folder / UNET_CONFIG).write_text(json.dumps(config))
    save_file(unet.state_dict(), folder / UNET_WEIGHTS)
    return unet


def load_unet(folder: Path, dtype: torch.dtype) -> nn.Module:
    with quiet_diffusers():
        unet: nn.Module = diffusers().UNet2DConditionModel.from_pretrained((folder / UNET_CONFIG).parent)
    return nn.Module.to(unet, dtype)


def sample_noised_steps(plan: Plan, data_ranks: int) -> list[StepBatch[Noised]]:
    """A step of several micro-batches, then a step that leaves some ranks with no examples."""
    config = json.loads(plan.model.config)
    generator = torch.Generator().manual_seed(0)
    # Each stage halves the image, and a norm over one pixel would pass no gradient.
    side = 2 ** len(config["block_out_channels"])

    def example() -> Noised:
        latents, target = torch.randn(2, config.get("in_channels", 4), side, side, generator=generator)
        caption = torch.randn(5, _WIDTH, generator=generator)
        extras = {"text_embeds": caption[0], "time_ids": torch.arange(_SIZE_NUMBERS)}
        return Noised(latents, torch.randint(1000, (), generator=generator), caption, extras, target, torch.ones(()))

    def step(count: int) -> StepBatch[Noised]:
        examples = [example() for _ in range(count)]
        # Each example claims a whole micro-batch's tokens, so that the step has several micro-batches.
        return noised_batch(count, plan.micro_batch_tokens, examples.__getitem__)

    return [step(min(data_ranks, 8) + 1), step(1)]
