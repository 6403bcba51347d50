"""Times the other commands, as whole processes and inside one that is already running."""

import io
import re
from argparse import Namespace
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.checking import DEVICES, spec_on
from benchmarks.measure import SHARDPLAN, header, medians_in_turn, name_of, row, run, write_spec
from shardplan import compile_file
from shardplan.cli.app import app

_WORKER = {"command": ["python3", "-m", "dynamo.vllm"], "args": ["--model", "served"]}
_DEPLOYMENT = {
    "apiVersion": "nvidia.com/v1alpha1",
    "kind": "DynamoGraphDeployment",
    "spec": {"services": {"Worker": {"componentType": "worker", "extraPodSpec": {"mainContainer": _WORKER}}}},
}


def _in_this_process(*arguments: object) -> None:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        app(list(map(str, arguments)), standalone_mode=False)


def _commands(model: str, folder: Path) -> dict[str, tuple[object, ...]]:
    spec, plan, other = spec_on(DEVICES, model, folder / "spec.json"), folder / "plan.json", folder / "other.json"
    compile_file(spec, plan).unwrap()
    compile_file(spec_on(2 * DEVICES, model, folder / "larger.json"), other).unwrap()
    base = write_spec(folder / "base.json", **_DEPLOYMENT)
    return {
        "search": ("search", spec),
        "search --fewest": ("search", spec, "--fewest"),
        "explain": ("explain", plan),
        "explain --html": ("explain", plan, "--html", folder / "page.html"),
        "diff": ("diff", plan, other),
        "mappings": ("mappings", model, "--gpus", "1-64", "--device", "h100-80gb"),
        "deploy": ("deploy", model, "--mapping", "TP=1", "--base", base),
        "verify": ("verify", spec),
    }


def report(settings: Namespace) -> None:
    header("Model", "Command", "Whole process, s", "In a running one, s")
    for model in settings.configs:
        with TemporaryDirectory() as folder:
            for name, arguments in _commands(model, Path(folder)).items():
                if re.search(settings.only, f"{model} {name}"):
                    works = {"whole": partial(run, *SHARDPLAN, *arguments)}
                    if name != "verify":  # it starts ranks of its own
                        works["inside"] = partial(_in_this_process, *arguments)
                    whole, *inside = medians_in_turn(works, settings.repeats).values()
                    row(name_of(model), f"`{name}`", f"{whole:.2f}", f"{inside[0]:.2f}" if inside else "")
