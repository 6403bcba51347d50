"""The frozen parts of a diffusers pipeline, which a run loads beside the UNet."""

import json
from pathlib import Path

from shardplan.checking.preflight.json_files import damage_in
from shardplan.files.base_weights import PIPELINE_WEIGHTS
from shardplan.files.weight_headers import bad_weights, read_header, weight_file_names
from shardplan.schemas.graph.sources import PIPELINE_INDEX

_PARTS = ("scheduler", "tokenizer", "tokenizer_2", *(Path(each).parent.name for each in PIPELINE_WEIGHTS))


def _require_whole(file: Path) -> None:
    if problem := damage_in(file):
        raise bad_weights(problem, "fetch the file again")


def require_pipeline(folder: Path) -> None:
    _require_whole(folder / PIPELINE_INDEX)
    index = json.loads((folder / PIPELINE_INDEX).read_bytes())
    listed = [part for part in _PARTS if isinstance(index, dict) and index.get(part) not in (None, [None, None])]
    for part in listed:
        if not (files := sorted(folder.glob(f"{part}/*.json"))):
            raise bad_weights(f"{folder} lacks the files of the pipeline's {part}", "fetch them again")
        for file in files:
            _require_whole(file)
    for single in (each for each in PIPELINE_WEIGHTS if Path(each).parent.name in listed):
        for name in weight_file_names(folder, single):
            read_header(folder / name)
