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
from difflib import SequenceMatcher
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ruamel.yaml import YAML

from benchmarks.parity.jobs import RECIPES, link_models, write_data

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


def _in_shardplan(folder: Path, output: str, *overrides: str) -> Any:
    command = [sys.executable, "-m", "shardplan"]
    job = ["recipe.yaml", "--gpus=1", "--device=cpu", *(f"--set={each}" for each in (f"output={output}", *overrides))]
    examples = json.loads(_output([*command, "preview", *job, "--format", "json"], folder))["examples"]
    _output([*command, "run", *job], folder)
    steps = [json.loads(line) for line in (folder / output / "metrics.jsonl").read_text().splitlines()]
    return {"examples": examples, "steps": steps}


def _marked(example: _Example) -> list[str]:
    """Each id, with a star if it is labelled. The first token has no prediction, so its label is never used."""
    labels = [-1, *example["labels"][1:]]
    return [f"{token}{'*' * (label >= 0)}" for token, label in zip(example["input_ids"], labels, strict=True)]


def _differences(ours: Sequence[_Example], theirs: Sequence[_Example]) -> Counter[str]:
    """Each of our sequences is held against the peer's that is most like it."""
    assert len(ours) == len(theirs), f"shardplan has {len(ours)} sequences, and the peer {len(theirs)}"
    found: Counter[str] = Counter()
    for our in map(_marked, ours):
        their = max(map(_marked, theirs), key=lambda each: SequenceMatcher(None, our, each, autojunk=False).ratio())
        for kind, start, stop, other_start, other_stop in SequenceMatcher(
            None, our, their, autojunk=False
        ).get_opcodes():
            if kind != "equal":
                found[f"[{' '.join(our[start:stop])}] / [{' '.join(their[other_start:other_stop])}]"] += 1
    return found


def _show_steps(ours: Any, theirs: Any) -> None:
    names = (("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate"))
    for our, their in zip(ours["steps"], theirs["steps"], strict=True):
        print(f"  step {our['step']}:", *(f"{name} {our[name]:.6g} / {float(their[key]):.6g} " for name, key in names))


def _compare(peer: str, python: Path, folder: Path) -> None:
    theirs, ours = _in_peer(peer, python, folder), _in_shardplan(folder, "ours")
    differences = _differences(ours["examples"], theirs["examples"])
    print(f"  {len(ours['examples'])} sequences, with {sum(differences.values())} differences in ids and *labels")
    for difference, count in differences.items():
        print(f"    {count} x {difference}")
    _show_steps(ours, theirs)
    if differences and "side" not in ours["examples"][0]:
        print("  on the peer's own ids and labels:")
        (folder / "ids.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in theirs["examples"]))
        _show_steps(_in_shardplan(folder, "ours-on-theirs", "data={path: ids.jsonl}"), theirs)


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
                link_models(folder)
                write_data(options.data, folder)
                YAML().dump({**recipe, "output_dir": "theirs"}, folder / "recipe.yaml")
                _compare(peer, python, folder)


if __name__ == "__main__":
    main()
