"""Tests and measures shardplan on one GPU in under eight minutes, with no network, and writes one report."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.parts import Part, Report
from benchmarks.random_models import SHAPES

_PYTEST = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-q")
_TEST_FILES = ("tests/gpu/test_device.py", "tests/training/test_attention.py")
_OURS, _COMPILED_PEER = "shardplan, compiled", "Trainer, padding-free, compiled"
# The parts that run at once share the cores.
_SHARING = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}


class Timing(NamedTuple):
    shape: str
    batch_size: int
    max_length: int
    until: int


class Schedule(NamedTuple):
    """Times are seconds from the start."""

    device: str
    tests: tuple[str, ...]
    """pytest's arguments that select them."""
    test_processes: int
    memory_cases: str
    steps: int
    listing_until: int
    checks_until: int
    timings: tuple[Timing, ...]
    peers: tuple[str, ...]


ON_A_GPU = Schedule(
    device="gpu",
    tests=("-k", "test_device or cuda"),
    test_processes=9,
    memory_cases="",
    steps=12,
    listing_until=45,
    checks_until=190,
    timings=(Timing("1B", 20, 1024, until=315), Timing("8B", 8, 1024, until=470)),
    peers=("Trainer, padding-free, Liger", _COMPILED_PEER),
)
REHEARSAL = Schedule(
    device="cpu",
    tests=("-m", "slow", "-k", "bf16 and (full or window)"),
    test_processes=2,
    memory_cases=", fp32",
    steps=3,
    listing_until=120,
    checks_until=900,
    timings=(Timing("tiny", 4, 32, until=1200),),
    peers=("Trainer, padding-free", _COMPILED_PEER),
)


def _module(name: str, *arguments: object) -> tuple[object, ...]:
    return (sys.executable, "-m", name, *arguments)


def _benchmark(schedule: Schedule, timing: Timing, model: Path, *others: object) -> tuple[object, ...]:
    job = ("--suites", "training", "--only", "^LoRA$", "--model", model, "--synthetic", "--repeats", 1)
    sizes = ("--batch-size", timing.batch_size, "--max-length", timing.max_length)
    return _module("benchmarks", "--device", schedule.device, "--ranks", 1, *job, *sizes, *others)


def _test_parts(schedule: Schedule, listing: Part) -> list[Part]:
    """Not xdist: the tests of one `ranks` launch run in one worker, and report only when all have ended."""
    tests = [line for line in listing.output.splitlines() if line.startswith("tests/") and "::" in line]
    count = min(schedule.test_processes, len(tests))
    command = (*_PYTEST, *schedule.tests, "-rfEsp", "--tb=short", "--disable-warnings")
    return [
        Part(f"Tests {index + 1}", (*command, *tests[index::count]), schedule.checks_until, False, _SHARING)
        for index in range(count)
    ]


def _write_config(shape: str, folder: Path) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    return folder


def _preparations(schedule: Schedule, timing: Timing, folder: Path) -> list[Part]:
    """Blocks share their compiled code, so a model of two fills the compiler's cache for the timed run."""
    shape, until = timing.shape, schedule.checks_until
    weights = _module("benchmarks.random_models", _write_config(shape, folder / shape))
    config = _write_config(shape, folder / f"{shape}-config")
    two_blocks = _benchmark(schedule, timing, config, "--resize", "num_hidden_layers=2", "--steps", 3)
    commands = {
        "random weights": weights,
        "shardplan compiles two blocks on a busy device": (*two_blocks, "--contenders", _OURS, "--peers"),
        "the peer compiles two blocks on a busy device": (*two_blocks, "--contenders", "^$", "--peers", _COMPILED_PEER),
    }
    return [Part(f"{shape}, {title}", command, until, variables=_SHARING) for title, command in commands.items()]


def _run(schedule: Schedule, report: Report, folder: Path) -> None:
    collect = (*_PYTEST, "--collect-only", *schedule.tests, *_TEST_FILES)
    listing = Part("The list of tests", collect, schedule.listing_until, prints_markdown=False)
    report.run(Part("Versions", _module("benchmarks.versions", schedule.device), schedule.listing_until), listing)

    memory = _module("benchmarks.device_memory", schedule.device, "--only", schedule.memory_cases)
    report.run(
        *_test_parts(schedule, listing),
        Part("Predicted against allocated memory", memory, schedule.checks_until, variables=_SHARING),
        *(part for timing in schedule.timings for part in _preparations(schedule, timing, folder)),
    )
    for timing in schedule.timings:
        contenders = ("--contenders", _OURS, "--peers", *schedule.peers)
        command = _benchmark(schedule, timing, folder / timing.shape, "--steps", schedule.steps, *contenders)
        report.run(Part(f"{timing.shape} with LoRA, timed alone", command, timing.until))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-report.md"), help="the Markdown file to write")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with tiny shapes and a few tests")
    settings = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings.report.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        # The compiler's cache starts cold, and a part that is ended leaves no files behind.
        os.environ.update(TMPDIR=name, TORCHINDUCTOR_CACHE_DIR=f"{name}/inductor", HF_HUB_OFFLINE="1")
        title = "A rehearsal of the GPU report, on the CPU" if settings.rehearse else "shardplan on one GPU"
        report = Report(title, settings.report, Path(name))
        _run(REHEARSAL if settings.rehearse else ON_A_GPU, report, Path(name))
    print(f"wrote {settings.report}")
    raise SystemExit(any(part.state != "passed" for part in report.parts))


if __name__ == "__main__":
    main()
