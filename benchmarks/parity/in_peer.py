"""Runs in a peer's own environment: trains a recipe, and records the first step's examples and every step's log.

python in_peer.py PEER RECIPE RESULT
"""

import importlib.machinery
import importlib.util
import json
import sys
import types
from pathlib import Path
from typing import Any

import transformers

_IGNORED = -100


def _examples(batch: Any) -> list[dict[str, list[int]]]:
    ids = batch["input_ids"]
    labels = batch["labels"] if "labels" in batch else ids.masked_fill(batch["completion_mask"] == 0, _IGNORED)
    is_real = batch["attention_mask"].bool()
    return [
        {"input_ids": row[mask].tolist(), "labels": learnt[mask].tolist()}
        for row, learnt, mask in zip(ids, labels, is_real, strict=True)
    ]


def _record(result: dict[str, list[Any]]) -> None:
    trainer: Any = transformers.Trainer
    training_step, log = trainer.training_step, trainer.log

    def recording_step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.state.global_step == 0:
            result["examples"] += _examples(inputs)
        return training_step(self, model, inputs, *args, **kwargs)

    def recording_log(self: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            result["steps"].append(dict(logs))
        return log(self, logs, *args, **kwargs)

    trainer.training_step, trainer.log = recording_step, recording_log


def _train(peer: str, recipe: str) -> None:
    if peer == "axolotl":
        importlib.import_module("axolotl.cli.train").do_cli(recipe)
    elif peer == "llamafactory":
        # It imports torchaudio for every job, and the CPU build of torch has none.
        if not importlib.util.find_spec("torchaudio"):
            sys.modules["torchaudio"] = types.ModuleType("torchaudio")
            sys.modules["torchaudio"].__spec__ = importlib.machinery.ModuleSpec("torchaudio", None)
        sys.argv = [peer, recipe]
        importlib.import_module("llamafactory.train.tuner").run_exp()
    else:
        script = importlib.import_module(f"trl.scripts.{'dpo' if 'beta:' in Path(recipe).read_text() else 'sft'}")
        script.main(*script.make_parser().parse_args_and_config(["--config", recipe]))


if __name__ == "__main__":
    found: dict[str, list[Any]] = {"examples": [], "steps": []}
    _record(found)
    peer_name, recipe_file, result_file = sys.argv[1:]
    _train(peer_name, recipe_file)
    Path(result_file).write_text(json.dumps(found))
