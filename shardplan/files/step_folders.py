"""The folders of a run's checkpoints."""

import re
from pathlib import Path


def step_folders(folder: Path) -> list[Path]:
    """The checkpoint folders, complete or not, latest first."""
    found = (each for each in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", each.name))
    return sorted(found, key=lambda each: -int(each.name.removeprefix("step-")))
