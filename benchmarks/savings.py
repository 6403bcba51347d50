"""The memory and step time of each way to save memory, beside the plain way and the Trainer with the same option."""

import re
import statistics
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.contenders import Run, RunFailed, run_peer, run_shardplan
from benchmarks.machine import faster_precision
from benchmarks.measure import header, row
from benchmarks.training import ATTENTION, Job, prepare_work, set_up_contenders, sizes_for_tensor
from benchmarks.work import LORA_PLUS_RATIO

_TRAINER = {"cpu": "Trainer, single, labelled logits", "cuda": "Trainer, padding-free"}
_PLAIN = ("train.activation_checkpointing=false", "train.activation_offload=false", "train.compile=false")
_8BIT, _BF16 = "train.optimizer.name=adamw_8bit", "train.optimizer.master_weights=false"
_QLORA, _CHECKPOINTING = "adapter.scheme=qlora", "train.activation_checkpointing=true"


class Way(NamedTuple):
    name: str
    overrides: tuple[str, ...] = ()
    peer_options: tuple[str, ...] | None = ()
    """None: the Trainer has no such option."""


class Comparison(NamedTuple):
    job: Job
    precision: str
    ways: list[Way]
    """The plain one comes first."""


_OF_FULL_TUNING = [
    Way("plain"),
    Way("`adamw_8bit`", (_8BIT,), ("8-bit AdamW",)),
    Way("`muon`", ("train.optimizer.name=muon",), ("Muon",)),
    Way("selective checkpointing", ("train.activation_checkpointing=selective",), ("selective checkpointing",)),
    Way("checkpointing", (_CHECKPOINTING,), ("checkpointing",)),
]
_OFFLOAD = Way("offloaded checkpoints", (_CHECKPOINTING, "train.activation_offload=true"), ("offloaded checkpoints",))
_OF_BF16 = [
    Way("plain"),
    Way("bf16 weights", (_BF16,), ("bf16 weights",)),
    Way("bf16 weights and `adamw_8bit`", (_BF16, _8BIT), ("bf16 weights", "8-bit AdamW")),
]
_OF_LORA = [
    Way("plain"),
    Way("LoRA+", (f"train.optimizer.groups=[{{targets: [lora_B], lr_ratio: {LORA_PLUS_RATIO}}}]",), ("LoRA+",)),
    Way("8-bit base", (_QLORA, "adapter.bits=8"), ("8-bit base",)),
    Way("4-bit base", (_QLORA,), ("4-bit base",)),
]
_OF_EXPERTS = [
    Way("experts at full width", (_QLORA, "adapter.quantize_experts=false"), ("4-bit base",)),
    Way("quantised experts", (_QLORA,), None),
]


def _comparisons(settings: Namespace, device_type: str) -> dict[str, Comparison]:
    precision, ranks = settings.precision or faster_precision(device_type), settings.ranks
    full = Job(settings.model, None, {}, (), settings.max_length)
    experts = replace(full, model=settings.moe, lora_targets=ATTENTION)
    found = {
        "full": Comparison(full, precision, [*_OF_FULL_TUNING, *([_OFFLOAD] if device_type == "cuda" else [])]),
        "full, in bf16": Comparison(full, "bf16", _OF_BF16),
        "LoRA": Comparison(replace(full, lora_targets=("all",)), precision, _OF_LORA),
        "QLoRA on attention, experts": Comparison(experts, precision, _OF_EXPERTS),
    }
    if ranks > 1:
        tensor = f"parallel={{tensor: {ranks}}}"
        ways = [
            Way("plain", (tensor, "sharding.sequence_parallel=false"), ("tensor",)),
            Way("sequence parallelism", (tensor, "sharding.sequence_parallel=true"), None),
        ]
        found[f"full, tensor {ranks}"] = Comparison(replace(full, changes=sizes_for_tensor(ranks)), precision, ways)
    return found


def _measured(start: Callable[[], Run], settings: Namespace) -> tuple[str, str]:
    try:
        runs = [start() for _ in range(settings.repeats)]
    except RunFailed as failure:
        print(str(failure)[-3000:], file=sys.stderr)
        return "failed", ""
    seconds = statistics.median(each for run in runs for each in run.step_seconds[settings.warm_up :])
    return f"{max(run.peak_gib for run in runs):.2f}", f"{seconds:.2f}"


def report(settings: Namespace) -> None:
    set_up_contenders(settings.ranks)
    device_type = "cpu" if settings.device == "cpu" else "cuda"
    header("Job", "With", "Peak, GiB", "Step, s", "The Trainer's peak, GiB", "Its step, s")
    for title, (job, precision, ways) in _comparisons(settings, device_type).items():
        if not (chosen := [way for way in ways if re.search(settings.only, f"{title}: {way.name}")]):
            continue
        with TemporaryDirectory() as folder:
            work = prepare_work(job, settings, precision, Path(folder))
            for way in chosen:
                ours = _measured(partial(run_shardplan, work, {}, (*_PLAIN, *way.overrides)), settings)
                theirs = "no such option", ""
                if way.peer_options is not None:
                    peer = ", ".join([_TRAINER[device_type], *way.peer_options])
                    theirs = _measured(partial(run_peer, work, peer, savers=()), settings)
                row(title, way.name, *ours, *theirs)
