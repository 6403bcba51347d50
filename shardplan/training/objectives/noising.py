"""Encodes and noises captioned images, on the rank that trains on each."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardplan.data.examples import Boundary, StepBatch
from shardplan.data.holding_out import held_out_masks
from shardplan.data.image_list import read_square
from shardplan.files.model_files import fetch_files
from shardplan.files.weight_headers import bad_weights
from shardplan.runtime.building.unet import diffusers, quiet_diffusers
from shardplan.runtime.weights.random_init import seed_for
from shardplan.schemas.diagnostic import in_brief
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.objectives import Diffusion
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData
from shardplan.training.objectives.diffusion import Noised, noised_batch

_FROZEN_PARTS = (
    "model_index.json", "scheduler/*", "tokenizer*/*", "*/config.json",
    "vae/diffusion_pytorch_model.safetensors", "text_encoder*/model.safetensors",
)  # fmt: skip
_UNUSED_PARTS = ("unet", "safety_checker", "feature_extractor", "image_encoder")


class Noiser:
    """Runs the pipeline's frozen parts (VAE, text encoders, noise schedule), unsharded and in fp32."""

    def __init__(self, plan: Plan, plan_folder: Path, device: torch.device) -> None:
        assert isinstance(plan.objective, Diffusion) and isinstance(plan.model.family, DiffusionUNet)
        library = diffusers()
        folder = fetch_files(plan.model.source, plan_folder, _FROZEN_PARTS)
        try:
            parts = json.loads((folder / "model_index.json").read_bytes())
            left_out = dict.fromkeys(parts.keys() & _UNUSED_PARTS)
            # A pipeline's own classes only: its repository's code never runs.
            with quiet_diffusers():
                pipeline = library.DiffusionPipeline.from_pretrained(folder, use_safetensors=True, **left_out)
                self._schedule = library.DDPMScheduler.from_config(pipeline.scheduler.config)
            self._pipeline: Any = pipeline.to(device)
            factor = pipeline.vae_scale_factor
        except Exception as error:  # diffusers, transformers and safetensors each raise their own
            problem = in_brief(error)
            raise bad_weights(f"cannot load the pipeline in {folder}: {problem}", "check its files") from None
        self._device = device
        self._side = plan.objective.resolution or plan.model.family.latent_side * factor
        self.positions = (self._side // factor) ** 2

    def _conditions(self, caption: str) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        options = {"device": self._device, "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
        with quiet_diffusers():  # it warns of every caption that is longer than the text encoder takes
            encoded, _, *pooled = self._pipeline.encode_prompt(caption, **options)
        size = torch.tensor([self._side, self._side, 0, 0, self._side, self._side])
        extras = {"text_embeds": pooled[0][0], "time_ids": size} if pooled else {}  # only SDXL pools the caption
        return encoded[0], extras

    @torch.no_grad()
    def noised(self, file: Path, caption: str, seed: int) -> Noised:
        generator = torch.Generator().manual_seed(seed)
        vae, schedule = self._pipeline.vae, self._schedule
        pixels = torch.from_numpy(read_square(file, self._side)).permute(2, 0, 1) / 127.5 - 1
        clean = (
            vae.encode(pixels[None].to(self._device)).latent_dist.sample(generator).cpu() * vae.config.scaling_factor
        )
        noise = torch.randn(clean.shape, generator=generator)
        timestep = torch.randint(schedule.config.num_train_timesteps, (1,), generator=generator)
        targets = {"epsilon": noise, "sample": clean, "v_prediction": schedule.get_velocity(clean, noise, timestep)}
        target = targets[schedule.config.prediction_type]
        latents = schedule.add_noise(clean, noise, timestep)
        return Noised(latents[0], timestep[0], *self._conditions(caption), target[0], torch.ones(()))


@dataclass(frozen=True)
class ImageData:
    images: Sequence[Sequence[str]]
    source_sizes: Sequence[int]
    noiser: Noiser
    seed: int

    def __len__(self) -> int:
        return len(self.images)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.full(len(self), self.noiser.positions)

    @property
    def continued(self) -> NDArray[np.bool_]:
        return np.zeros(len(self), bool)

    def batch(self, examples: Sequence[int], start: int = 0) -> StepBatch[Noised]:
        """An example's noise is seeded by its position in the run, so it does not depend on the rank."""

        def noised(index: int) -> Noised:
            file, caption = self.images[examples[index]]
            return self.noiser.noised(Path(file), caption, seed_for(self.seed, start + index, examples[index]))

        return noised_batch(len(examples), self.noiser.positions, noised)


def open_images(
    plan: Plan, lists: Sequence[PreparedData], folder: Path, noiser: Noiser
) -> tuple[ImageData, ImageData | None]:
    """The images to train on, and those to evaluate on."""
    assert plan.data is not None
    listed = [json.loads((folder / each.file_name).read_bytes()) for each in lists]
    count = len(plan.data.training_sources)
    trained, evaluated = listed[:count], listed[count:]
    if plan.data.held_out:
        masks = held_out_masks(plan.data.held_out, [np.full(len(images), Boundary.ROW) for images in listed])
        trained = [list(compress(images, ~mask)) for images, mask in zip(listed, masks, strict=True)]
        evaluated = [list(compress(images, mask)) for images, mask in zip(listed, masks, strict=True)]

    def joined(sources: list[list[Sequence[str]]]) -> ImageData:
        images = [image for source in sources for image in source]
        return ImageData(images, [len(source) for source in sources], noiser, plan.training.seed)

    return joined(trained), joined(evaluated) if evaluated else None
