"""The files in a folder that a job's base weights come from."""

from pathlib import Path

from shardplan.compiler.identity import digest
from shardplan.files.model_files import SINGLE_FILE
from shardplan.files.paths import under
from shardplan.files.weight_headers import main_file, weight_file_names
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.plan import PlannedModel

# The frozen parts of a pipeline, which turn images and captions into the UNet's inputs.
PIPELINE_WEIGHTS = (
    "vae/diffusion_pytorch_model.safetensors",
    f"text_encoder/{SINGLE_FILE}",
    f"text_encoder_2/{SINGLE_FILE}",
)


def base_weight_files(model: PlannedModel, plan_folder: Path) -> dict[str, Path]:
    """By name in the model's folder. Empty unless the weights are read from a folder."""
    if model.init != "pretrained" or not isinstance(model.source, FolderSource):
        return {}
    folder = under(plan_folder, model.source.path)
    names = weight_file_names(folder, main_file(model))
    if isinstance(model.family, DiffusionUNet):
        parts = (name for single in PIPELINE_WEIGHTS for name in weight_file_names(folder, single))
        names += [name for name in parts if (folder / name).exists()]
    return {name: folder / name for name in names}


def stamp_of(files: dict[str, Path]) -> str:
    return digest([(name, file.stat().st_size, file.stat().st_mtime_ns) for name, file in files.items()])
