"""Times `check` and `compile` as whole processes, beside building and sharding the model on the meta device."""

import json
import re
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks.measure import SHARDPLAN, header, medians_in_turn, name_of, row, run, source_of, write_spec
from shardplan import check_file, load_plan

DEVICES = 1024


def spec_on(devices: int, model: str, file: Path, **sections: object) -> Path:
    """The layout is left to the compiler."""
    cluster = {"nodes": devices // 8, "devices_per_node": 8, "device": "h100-80gb"}
    train = {"batch_size": devices}
    return write_spec(file, model={"source": source_of(model)}, cluster=cluster, train=train, **sections)


def _report_model(model: str, repeats: int, folder: Path) -> None:
    spec = spec_on(DEVICES, model, folder / "spec.json")
    with_lora = spec_on(DEVICES, model, folder / "lora.json", adapter={"scheme": "lora"})
    architecture = load_plan(spec).model.architecture
    works = {
        "baseline": partial(run, sys.executable, "-m", "benchmarks.meta_peer", model, architecture, DEVICES),
        "check": partial(run, *SHARDPLAN, "check", spec),
        "lora": partial(run, *SHARDPLAN, "check", with_lora),
        "compile": partial(run, *SHARDPLAN, "compile", spec, "-o", folder / "plan.json"),
        "plan": partial(run, *SHARDPLAN, "check", folder / "plan.json"),
        "cold": lambda: run(*SHARDPLAN, "check", spec, SHARDPLAN_CACHE=mkdtemp(dir=folder)),
    }
    baseline, *ours = medians_in_turn(works, repeats).values()
    row(name_of(model), f"{baseline:.1f}", *(f"{each:.2f} ({baseline / each:.1f}x)" for each in ours))


def _deepened(model: str, factor: int, folder: Path) -> str:
    config = json.loads(load_plan(spec_on(DEVICES, model, folder / "spec.json")).model.config)
    text = config.get("text_config", config)
    layers = text["num_hidden_layers"]
    listed = {key: each for key, each in text.items() if isinstance(each, list) or key.endswith("override_pattern")}
    text |= {key: each * factor for key, each in listed.items() if len(each) == layers}
    text["num_hidden_layers"] = layers * factor
    return str(write_spec(folder / "config.json", **config))


def _report_growth(model: str, repeats: int, folder: Path) -> None:
    cases = [(8, model), (DEVICES, model), (2**14, model), (DEVICES, _deepened(model, 10, folder))]
    specs = [spec_on(devices, source, folder / f"{index}.json") for index, (devices, source) in enumerate(cases)]
    fits = [check_file(spec).ok for spec in specs]
    # A job that does not fit exits with 1, and is timed all the same.
    works = {str(spec): partial(run, "sh", "-c", '"$@"; true', "-", *SHARDPLAN, "check", spec) for spec in specs}
    times = zip(medians_in_turn(works, repeats).values(), fits, strict=True)
    row(name_of(model), *(f"{seconds:.2f}{'' if ok else ' (refused)'}" for seconds, ok in times))


def report(settings: Namespace) -> None:
    models = [each for each in settings.configs if re.search(settings.only, each)]
    for columns, report_one in (
        (
            ("Meta build, s", "Warm check", "With LoRA", "Warm compile", "Check of the plan", "Cold check"),
            _report_model,
        ),
        (("Warm check on 8 devices, s", f"On {DEVICES:,}", "On 16,384", "With 10x the layers"), _report_growth),
    ):
        header("Model", *columns)
        for model in models:
            with TemporaryDirectory() as folder:
                report_one(model, settings.repeats, Path(folder))
