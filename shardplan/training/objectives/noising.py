"""Captioned images: checked once by the first rank, then encoded and noised by the rank that trains on each."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardplan.data.examples import StepBatch
from shardplan.data.images import captioned_images
from shardplan.data.rows import BadRows, bad_data
from shardplan.data.sources import sources_of
from shardplan.data.token_cache import split_off
from shardplan.files.durable import writing
from shardplan.files.model_files import fetch_files
from shardplan.runtime.building.unet import diffusers
from shardplan.runtime.weights.files import bad_weights
from shardplan.runtime.weights.random_init import seed_for
from shardplan.schemas.diagnostic import ShardplanError, in_brief
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.forward import DenoisingLoss
from shardplan.schemas.runs import PreparedData
from shardplan.training.objectives.diffusion import Noised

_FROZEN_PARTS = (
    "model_index.json", "scheduler/*", "tokenizer*/*", "*/config.json",
    "vae/diffusion_pytorch_model.safetensors", "text_encoder*/model.safetensors",
)  # fmt: skip
_UNUSED_PARTS = ("unet", "safety_checker", "feature_extractor", "image_encoder")


def _square(file: Path, side: int) -> torch.Tensor:
    """The middle of the image as a camera's viewer would turn it, on white, from -1 to 1."""
    diffusers()  # which brings Pillow
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as stored:
            image = ImageOps.fit(
                ImageOps.exif_transpose(stored).convert("RGBA"), (side, side), Image.Resampling.LANCZOS
            )
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise bad_data(f"cannot read the image {file}: {error}", "replace or remove it") from None
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return torch.from_numpy(np.array(on_white)).permute(2, 0, 1) / 127.5 - 1


def list_images(plan: Plan, plan_folder: Path, folder: Path) -> list[PreparedData]:
    """Takes the place of `tokenize`. It decodes every image, so that a broken one stops the job before it starts."""
    assert plan.data is not None
    found = []
    for index, source in enumerate(sources_of(plan.data, plan_folder)):
        digest, images, bad = hashlib.sha256(), [], BadRows()
        with source.blamed():
            for file, caption in captioned_images(source.location, bad):
                try:
                    _square(file, 1)
                    digest.update(hashlib.sha256(file.read_bytes()).digest() + json.dumps(caption).encode())
                    images.append((str(file.resolve()), caption))
                except ShardplanError as error:
                    bad.add(error)
            bad.stop_if_any()
        listing = folder / f"images-{index}.json"
        with writing(folder):
            listing.write_text(json.dumps(images))
        found.append(
            PreparedData(file_name=listing.name, digest=digest.hexdigest(), examples=len(images), cut=0, unlabelled=0)
        )
    return found


class Noiser:
    """The pipeline's frozen parts, whole on every rank and in fp32."""

    def __init__(self, plan: Plan, plan_folder: Path, device: torch.device) -> None:
        assert isinstance(plan.forward.loss, DenoisingLoss)
        library, folder = diffusers(), fetch_files(plan.model.source, plan_folder, _FROZEN_PARTS)
        try:
            parts = json.loads((folder / "model_index.json").read_bytes())
            left_out = dict.fromkeys(parts.keys() & _UNUSED_PARTS)
            # A pipeline's own classes only: its repository's code never runs.
            pipeline = library.DiffusionPipeline.from_pretrained(folder, use_safetensors=True, **left_out)
            self._pipeline: Any = pipeline.to(device)
            self._schedule = library.DDPMScheduler.from_config(pipeline.scheduler.config)
            factor = pipeline.vae_scale_factor
        except Exception as error:  # diffusers, transformers and safetensors each raise their own
            problem = in_brief(error)
            raise bad_weights(f"cannot load the pipeline in {folder}: {problem}", "check its files") from None
        self._device = device
        self._side = plan.forward.loss.resolution or plan.forward.loss.latent_side * factor
        self.positions = (self._side // factor) ** 2

    def _conditions(self, caption: str) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        options = {"device": self._device, "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
        encoded, _, *pooled = self._pipeline.encode_prompt(caption, **options)
        size = torch.tensor([self._side, self._side, 0, 0, self._side, self._side])
        return encoded[0], {"text_embeds": pooled[0][0], "time_ids": size} if pooled else {}

    @torch.no_grad()
    def noised(self, file: Path | None, caption: str, seed: int) -> Noised:
        """With no file, a grey image."""
        generator, vae, schedule = torch.Generator().manual_seed(seed), self._pipeline.vae, self._schedule
        pixels = _square(file, self._side) if file else torch.zeros(3, self._side, self._side)
        clean = (
            vae.encode(pixels[None].to(self._device)).latent_dist.sample(generator).cpu() * vae.config.scaling_factor
        )
        noise = torch.randn(clean.shape, generator=generator)
        timestep = torch.randint(schedule.config.num_train_timesteps, (1,), generator=generator)
        targets = {"epsilon": noise, "sample": clean, "v_prediction": schedule.get_velocity(clean, noise, timestep)}
        target, latents = targets[schedule.config.prediction_type], schedule.add_noise(clean, noise, timestep)
        return Noised(latents[0], timestep[0], *self._conditions(caption), target[0], torch.ones(()))


@dataclass(frozen=True)
class ImageData:
    images: Sequence[Sequence[str]]
    noiser: Noiser
    seed: int

    def __len__(self) -> int:
        return len(self.images)

    def batch(self, examples: Sequence[int], start: int = 0) -> StepBatch[Noised]:
        """The noise follows an example's place in the run, which begins at `start`, and not the rank that takes it."""

        def noised(index: int) -> Noised:
            file, caption = self.images[examples[index]]
            return self.noiser.noised(Path(file), caption, seed_for(self.seed, start + index, examples[index]))

        lengths = [self.noiser.positions] * len(examples)
        return StepBatch(lengths, len(examples), lambda indices: [noised(index) for index in indices])


def open_images(
    plan: Plan, lists: Sequence[PreparedData], folder: Path, noiser: Noiser
) -> tuple[ImageData, ImageData | None]:
    """The images to train on, and those to evaluate on."""
    data, *others = (
        ImageData(json.loads((folder / each.file_name).read_bytes()), noiser, plan.training.seed) for each in lists
    )
    if (rows := split_off(plan, len(data))) is None:
        return data, next(iter(others), None)
    trained, evaluated = (replace(data, images=[data.images[row] for row in each]) for each in rows)
    return trained, evaluated
