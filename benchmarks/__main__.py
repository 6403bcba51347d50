"""Runs shardplan and its peers in turn on the same work, and prints medians and ratios."""

import argparse
import os
from pathlib import Path

from benchmarks import checking, commands, loading, savings, schemes, training
from benchmarks.machine import DTYPES, cluster_of

SUITES = {
    "training": training,
    "loading": loading,
    "check": checking,
    "commands": commands,
    "schemes": schemes,
    "savings": savings,
}
DENSE, MOE = "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"


def _size(text: str) -> tuple[str, int]:
    key, _, value = text.partition("=")
    return key, int(value)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    add("--only", default="", help="a regular expression for the names of the rows")
    add("--data", type=Path, default=Path("examples/calendar.jsonl"), help="the examples to train on")
    add("--model", default=DENSE, help="the dense model to train")
    add("--moe", default=MOE, help="the mixture of experts to train")
    add("--configs", nargs="+", default=[DENSE, MOE], help="the models to check and serve: hub ids or folders")
    add("--contenders", default="", help="a regular expression for who trains, such as 'shardplan$|single'")
    add("--peers", nargs="*", help="in place of the usual peers, each as its options: 'TRL, single, compiled'")
    add("--precision", choices=DTYPES, help="of training. Default: the one in which this machine multiplies faster")
    add("--synthetic", action="store_true", help="train on random ids of uneven length, in place of --data")
    add("--resize", nargs="+", type=_size, default=[], metavar="KEY=N", help="train random weights of other sizes")
    add("--device", default="cpu", help="as in a spec; `gpu` is whatever this machine has")
    add("--ranks", type=int, help="default: 2 on a CPU, else every GPU")
    add("--batch-size", type=int, default=16)
    add("--max-length", type=int, default=512)
    add("--steps", type=int, default=7)
    add("--warm-up", type=int, default=2, help="how many of the steps are not timed")
    add("--repeats", type=int, default=3, help="how often each contender runs")
    settings = parser.parse_args()
    settings.cluster = cluster_of(settings.device, settings.ranks)
    settings.ranks = settings.cluster["devices_per_node"]
    # Installed packages have their bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for suite in settings.suites:
        SUITES[suite].report(settings)


main()
