"""Times shardplan and the transformers Trainer in turn, on the same examples in the same steps."""

import json
import os
import re
import statistics
import subprocess
import time
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.measure import header, row, seconds_of, source_of, torchrun, write_spec
from shardplan import compile_file, load_plan
from shardplan.checking.preview import preview_plan
from shardplan.compiler.devices import GPUS
from shardplan.schemas.base import GIB

PEERS = ("default", "tuned-ddp", "tuned-fsdp", "tuned-tensor", "tuned-expert")
WARM_UP_STEPS = 2
# The peer cannot adapt experts that are split.
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class Job:
    model: str
    lora_targets: tuple[str, ...] | None
    contenders: dict[str, dict]
    """Our rows, each with the spec's sections that differ from the defaults."""
    peers: tuple[str, ...]
    plain_length: int | None = None
    """The data is cut into plain text of this length."""
    changes: dict = field(default_factory=dict)
    """To the model's config. Its weights are then random."""


@dataclass(frozen=True)
class Run:
    speeds: list[float]
    first_loss: float
    to_first_step: float
    through_first_step: float
    peak_gib: float


def cluster_of(device: str, ranks: int | None) -> dict:
    if device == "cpu":
        return {"device": device, "devices_per_node": ranks or 2}
    found = torch.cuda.get_device_properties(0)
    like = (name for name in GPUS if name.partition("-")[0] in found.name.lower().replace("rtx ", "rtx"))
    return {
        "device": next(like, device) if device == "gpu" else device,
        "devices_per_node": ranks or torch.cuda.device_count(),
        "memory_gib": found.total_memory / GIB,
    }


def jobs(settings: Namespace) -> dict[str, Job]:
    ranks, model, ours = settings.ranks, settings.model, {"shardplan": {}}
    data_parallel = ours | {f"shardplan, shard {ranks}": {"parallel": {"shard": ranks}}} if ranks > 1 else ours
    compiled = {"shardplan, compiled": {"train": {"compile": True}}}
    lora = Job(model, ("all",), data_parallel | compiled, PEERS[: 2 + (ranks > 1)])
    plain = Job(model, ("all",), ours, ("tuned-ddp",), settings.max_length)
    found = {
        "LoRA": lora,
        "full": replace(lora, lora_targets=None),
        "LoRA, plain text": plain,
        "full, plain text": replace(plain, lora_targets=None),
        "LoRA, 128k vocabulary, 2048 tokens": replace(plain, plain_length=2048, changes={"vocab_size": 128_256}),
    }
    if ranks == 1:
        return found | {"LoRA on attention, experts": Job(settings.moe, ATTENTION, ours, ("tuned-ddp",))}
    heads = {"num_attention_heads": 4 * ranks, "num_key_value_heads": ranks, "hidden_size": 256 * ranks}
    tensor, expert = (
        {"shardplan": {"parallel": each}} for each in ({"tensor": ranks}, {"shard": ranks, "expert": ranks})
    )
    return found | {
        f"full, tensor {ranks}": Job(model, None, tensor, ("tuned-tensor",), changes=heads | {"num_hidden_layers": 12}),
        f"LoRA on attention, expert {ranks}": Job(settings.moe, ATTENTION, expert, ("tuned-expert",)),
    }


def write_examples(file: Path, data: Path, model: str, count: int, length: int, plain: bool = False, **extra) -> Path:
    """Tokenised once for all contenders."""
    spec = write_spec(
        file.with_name("examples-spec.json"),
        model={"source": source_of(model), "init": "random"},
        cluster={"device": "cpu"},
        data={"path": data.resolve(), "shuffle": False, "overflow": "truncate"},
    )
    examples = preview_plan(load_plan(spec), file.parent, count=2**31).examples
    rows = [{"input_ids": each.input_ids[:length], "labels": each.labels[:length]} for each in examples]
    if plain:
        stream = [token for each in examples for token in each.input_ids]
        pieces = (stream[start : start + length] for start in range(0, len(stream) - length, length))
        rows = [{"input_ids": piece, "labels": piece} for piece in pieces]
    file.write_text("".join(json.dumps(rows[index % len(rows)] | extra) + "\n" for index in range(count)))
    return file


def _changed_model(job: Job, folder: Path) -> str:
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(job.model, **job.changes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(job.model).save_pretrained(folder)
    return str(folder)


def _arguments(name: str, job: Job, settings: Namespace, data: Path, output: Path) -> list[object]:
    if name in PEERS:
        given = {"model": job.model, "targets": job.lora_targets, "peer": name, "data": data, "output": output}
        given |= {key: getattr(settings, key) for key in ("batch_size", "steps", "device")}
        return ["-m", "benchmarks.trainer_peer", write_spec(output / "peer.json", **given)]
    sections = job.contenders[name]
    train = {"batch_size": settings.batch_size, "steps": settings.steps, "optimizer": {"lr": 1e-4}}
    spec = write_spec(
        output / "spec.json",
        model={"source": source_of(job.model)},
        cluster=settings.cluster,
        parallel=sections.get("parallel", "auto"),
        adapter=job.lora_targets and {"scheme": "lora", "rank": 16, "targets": job.lora_targets},
        data={"path": data, "max_length": settings.max_length, "shuffle": False},
        train=train | sections.get("train", {}),
        output=output,
    )
    compile_file(spec, output / "plan.json").unwrap()
    return ["-m", "shardplan", "run", output / "plan.json"]


def _run(name: str, job: Job, settings: Namespace, data: Path) -> Run:
    with TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        metrics = Path(folder, "metrics.jsonl")
        command = torchrun(settings.ranks, *_arguments(name, job, settings, data, Path(folder)))
        started, first_step = time.perf_counter(), None
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while (ended := os.wait4(process.pid, os.WNOHANG))[0] == 0:
            if first_step is None and metrics.exists() and metrics.stat().st_size:
                first_step = time.perf_counter() - started
            time.sleep(0.05)
        printed = Path(log.name).read_text()
        if ended[1] or first_step is None:
            raise SystemExit(f"{name} failed:\n{printed}")
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    on_gpu = re.search(r"highest peak memory of any rank: ([\d.]+) GiB of tensors", printed)
    return Run(
        speeds=[step["tokens"] / step["seconds"] for step in steps[WARM_UP_STEPS:]],
        first_loss=steps[0]["loss"],
        to_first_step=first_step - steps[0]["seconds"],
        through_first_step=first_step,
        peak_gib=float(on_gpu[1]) if on_gpu else ended[2].ru_maxrss / 2**20,
    )


def _report_job(title: str, job: Job, settings: Namespace, folder: Path) -> None:
    if job.plain_length:  # about as many tokens in a step as a quarter of the usual batch at full length
        examples = max(settings.batch_size * settings.max_length // 4 // job.plain_length, settings.ranks)
        settings = Namespace(**vars(settings) | {"batch_size": examples, "max_length": job.plain_length})
    count, is_plain = settings.batch_size * settings.steps, bool(job.plain_length)
    data = write_examples(folder / "data.jsonl", settings.data, job.model, count, settings.max_length, is_plain)
    job = replace(job, model=_changed_model(job, folder / "model")) if job.changes else job
    names = [name for name in (*job.contenders, *job.peers) if re.search(settings.contenders, name)]
    rounds = [[_run(name, job, settings, data) for name in names] for _ in range(settings.repeats)]
    speeds = []
    for name, runs in zip(names, zip(*rounds, strict=True), strict=True):
        speeds.append(statistics.median(speed for each in runs for speed in each.speeds))
        loss, to_step, through_step, peak = map(statistics.median, zip(*(list(vars(e).values())[1:] for e in runs)))  # noqa: B905
        figures = f"{speeds[-1]:.0f}", f"{speeds[0] / speeds[-1]:.2f}", f"{loss:.3f}", f"{to_step:.1f}"
        row(title, name, *figures, f"{through_step:.1f}", f"{peak:.2f}")


def _matmul_rate(device: str) -> float:
    side = 2048 if device == "cpu" else 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device="cpu" if device == "cpu" else "cuda")
    torch.set_num_threads(1)
    return 2 * side**3 / statistics.median(seconds_of(lambda: (matrix @ matrix)[0, 0].item()) for _ in range(21))


def report(settings: Namespace) -> None:
    print(f"\nOne rank multiplies bf16 matrices at {_matmul_rate(settings.device) / 1e9:,.0f} GFLOP/s.")
    header("Job", "", "Tokens/s", "Our ratio", "First loss", "To the first step, s", "Through it, s", "Peak, GiB")
    for title, job in jobs(settings).items():
        if re.search(settings.only, title):
            with TemporaryDirectory() as folder:
                _report_job(title, job, settings, Path(folder))
