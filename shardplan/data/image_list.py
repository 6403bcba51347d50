"""The captioned images of a job: decoded and listed once by its first rank."""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardplan.data.images import captioned_images
from shardplan.data.rows import BadRows, bad_data
from shardplan.data.sources import sources_of
from shardplan.files.durable import writing
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData


def read_square(file: Path, side: int) -> NDArray[np.uint8]:
    """The middle of the image, upright and on white, as (side, side, 3)."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        message, hint = "training on images needs Pillow", "pip install diffusers pillow"
        raise ShardplanError(codes.MISSING_EXTRA.at("model.source", message, hint)) from None
    try:
        with Image.open(file) as stored:
            upright = ImageOps.exif_transpose(stored).convert("RGBA")
            image = ImageOps.fit(upright, (side, side), Image.Resampling.LANCZOS)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise bad_data(f"cannot read the image {file}: {error}", "replace or remove it") from None
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


def list_images(plan: Plan, plan_folder: Path, folder: Path) -> list[PreparedData]:
    """Writes a list of each source's images. Every image is decoded, so that a broken one stops the job early."""
    assert plan.data is not None
    found = []
    for index, source in enumerate(sources_of(plan.data, plan_folder)):
        digest = hashlib.sha256()
        images = []
        bad = BadRows()
        with source.blamed():
            for file, caption in itertools.islice(
                captioned_images(source.location, bad, source.left_out), source.limit
            ):
                try:
                    read_square(file, 1)
                    digest.update(hashlib.sha256(file.read_bytes()).digest() + json.dumps(caption).encode())
                    images.append((str(file.resolve()), caption))
                except ShardplanError as error:
                    bad.add(error)
            bad.stop_if_any()
        listing = folder / f"images-{index}.json"
        with writing(folder):
            listing.write_text(json.dumps(images))
        found.append(
            PreparedData(
                file_name=listing.name, digest=digest.hexdigest(), examples=len(images), truncated=0, unlabelled=0
            )
        )
    return found
