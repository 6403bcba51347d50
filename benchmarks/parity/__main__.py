"""python -m benchmarks.parity --axolotl PYTHON --llamafactory PYTHON --trl PYTHON [--data FILE] [--only PATTERN]

Each PYTHON is that of an environment with the peer in it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ruamel.yaml import YAML

from benchmarks.parity.jobs import RECIPES, write_data

_Example = Mapping[str, list[int]]
_SECONDS = 900


def _output(command: Sequence[object], folder: Path) -> str:
    quiet = {"AXOLOTL_DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=os.environ | quiet, capture_output=True, text=True, timeout=_SECONDS
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def _in_peer(peer: str, python: Path, folder: Path) -> Any:
    _output([python.absolute(), Path(__file__).with_name("in_peer.py"), peer, "recipe.yaml", "peer.json"], folder)
    return json.loads((folder / "peer.json").read_text())


def _in_shardplan(folder: Path) -> Any:
    command = [sys.executable, "-m", "shardplan"]
    job = ["recipe.yaml", "--gpus", 1, "--device", "cpu", "--set", "output=ours"]
    examples = json.loads(_output([*command, "preview", *job, "--format", "json"], folder))["examples"]
    _output([*command, "run", *job], folder)
    steps = [json.loads(line) for line in (folder / "ours" / "metrics.jsonl").read_text().splitlines()]
    return {"examples": examples, "steps": steps}


def _difference(ours: _Example, theirs: _Example) -> str:
    """The first token has no prediction, so its label is never used."""
    length = len(ours["input_ids"])
    if theirs["input_ids"][:length] != ours["input_ids"]:
        return "other tokens"
    found = [f"the peer has {more} more tokens at the end"] if (more := len(theirs["input_ids"]) - length) else []
    pairs = list(zip(ours["labels"], theirs["labels"], strict=False))[1:]
    if only_theirs := [their for our, their in pairs if our != their and their >= 0]:
        found.append(f"the peer also labels {only_theirs}")
    if only_ours := [our for our, their in pairs if our != their and our >= 0]:
        found.append(f"shardplan also labels {only_ours}")
    return "; ".join(found) or "the same tokens and labels"


def _show(ours: Any, theirs: Any) -> None:
    examples = (sorted(each["examples"], key=lambda example: example["input_ids"]) for each in (ours, theirs))
    for difference, count in Counter(_difference(*pair) for pair in zip(*examples, strict=True)).items():
        print(f"  {count} sequences: {difference}")
    for our, their in zip(ours["steps"], theirs["steps"], strict=True):
        names = (("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate"))
        print(f"  step {our['step']}:", *(f"{name} {our[name]:.6g} / {float(their[key]):.6g} " for name, key in names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for peer in RECIPES:
        parser.add_argument(f"--{peer}", type=Path, metavar="PYTHON")
    parser.add_argument("--data", type=Path, default=Path("examples/calendar.jsonl"))
    parser.add_argument("--only", default="", metavar="PATTERN")
    options = parser.parse_args()
    for peer, recipes in RECIPES.items():
        for name, recipe in recipes.items():
            if not ((python := getattr(options, peer)) and re.search(options.only, name)):
                continue
            print(f"{peer}, {name} (shardplan / the peer)", flush=True)
            with TemporaryDirectory() as temporary:
                folder = Path(temporary)
                write_data(options.data, folder)
                YAML().dump({**recipe, "output_dir": "theirs"}, folder / "recipe.yaml")
                _show(_in_shardplan(folder), _in_peer(peer, python, folder))


if __name__ == "__main__":
    main()
