"""Times shardplan beside the transformers Trainer and TRL, on the same examples in the same steps."""

import os
import re
from argparse import Namespace
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoConfig

from benchmarks.comparison import Comparison
from benchmarks.contenders import run_peer, run_shardplan
from benchmarks.examples import synthetic_rows, tokenised_rows, within_vocabulary, write_rows
from benchmarks.machine import faster_precision, matmul_rate
from benchmarks.peers import TORCH_VARLEN, USUAL_PEERS, obstacle, packed_attention, peer_named
from benchmarks.random_models import write_random_model
from benchmarks.work import Work
from shardplan.launch.settings import use_expandable_segments

# The peer cannot adapt experts that are split.
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class Job:
    model: str
    lora_targets: tuple[str, ...] | None
    ours: dict[str, dict]
    """Our rows, each with its `parallel` and its keys of `train`."""
    peers: tuple[str, ...]
    plain_length: int | None = None
    """The data is split into plain text of this length."""
    changes: dict = field(default_factory=dict)
    """To the model's config. Its weights are then random."""


def sizes_for_tensor(ranks: int) -> dict[str, int]:
    return {"num_attention_heads": 4 * ranks, "num_key_value_heads": ranks, "hidden_size": 256 * ranks}


def jobs(settings: Namespace, device_type: str) -> dict[str, Job]:
    ranks, model, peers = settings.ranks, settings.model, USUAL_PEERS[device_type]
    ours = {"shardplan": {}, "shardplan, compiled": {"compile": True}}
    sharded = {f"shardplan, shard {ranks}": {"parallel": {"shard": ranks}}} if ranks > 1 else {}
    lora = Job(model, ("all",), ours | sharded, peers)
    plain = Job(model, ("all",), ours, peers, settings.max_length)
    found = {
        "LoRA": lora,
        "full": replace(lora, lora_targets=None),
        "LoRA, plain text": plain,
        "full, plain text": replace(plain, lora_targets=None),
        "LoRA, 128k vocabulary, 2048 tokens": replace(plain, plain_length=2048, changes={"vocab_size": 128_256}),
    }
    if ranks == 1:
        return found | {"LoRA on attention, experts": Job(settings.moe, ATTENTION, ours, peers)}

    def split(layout: str, **parallel: int) -> tuple[dict, tuple[str, ...]]:
        split_peers = tuple(f"Trainer, {batching}, {layout}" for batching in ("single", "padding-free"))
        return {"shardplan": {"parallel": parallel}}, split_peers

    tensor = Job(
        model, None, *split("tensor", tensor=ranks), changes=sizes_for_tensor(ranks) | {"num_hidden_layers": 12}
    )
    expert = Job(settings.moe, ATTENTION, *split("expert", shard=ranks, expert=ranks))
    return found | {f"full, tensor {ranks}": tensor, f"LoRA on attention, expert {ranks}": expert}


def prepare_work(job: Job, settings: Namespace, precision: str, folder: Path) -> Work:
    batch_size, length, is_plain = settings.batch_size, job.plain_length or settings.max_length, bool(job.plain_length)
    if is_plain:  # about as many tokens in a step as a quarter of the usual batch at full length
        batch_size = max(batch_size * settings.max_length // 4 // length // settings.ranks, 1) * settings.ranks
    changes = job.changes | dict(settings.resize)
    model = write_random_model(job.model, folder / "model", **changes) if changes else job.model
    count, vocab_size = batch_size * settings.steps, AutoConfig.from_pretrained(model).get_text_config().vocab_size
    if settings.synthetic:
        rows = synthetic_rows(vocab_size, count, length, is_plain)
    else:
        rows = tokenised_rows(settings.data, job.model, count, length, folder, is_plain)
    data = write_rows(folder / "data.jsonl", [within_vocabulary(row, vocab_size) for row in rows])
    return Work(model, job.lora_targets, str(data), batch_size, length, precision, settings.cluster)


def _compare(job: Job, work: Work, settings: Namespace, rate: float) -> bool:
    is_chosen = re.compile(settings.contenders).search
    ours = {name: partial(run_shardplan, work, each) for name, each in job.ours.items() if is_chosen(name)}
    peers = {}
    for name in filter(is_chosen, job.peers) if settings.peers is None else settings.peers:
        if reason := obstacle(peer_named(name), work.ranks):
            print(f"\nSkipped `{name}`: {reason}.")
        else:
            peers[name] = partial(run_peer, work, name)
    return Comparison(work, rate, settings.warm_up).run(ours, peers, settings.repeats)


def set_up_contenders(ranks: int) -> None:
    """Every contender gets the threads and the allocator that `shardplan run` would give itself."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(os.cpu_count() // ranks, 1)))
    use_expandable_segments()


def report(settings: Namespace) -> None:
    if settings.batch_size % settings.ranks or settings.steps <= settings.warm_up:
        raise SystemExit("--batch-size must be a multiple of the ranks, and --steps more than --warm-up")
    set_up_contenders(settings.ranks)
    device_type = "cpu" if settings.device == "cpu" else "cuda"
    precision = settings.precision or faster_precision(device_type)
    rate, attention = matmul_rate(device_type, settings.ranks, precision), packed_attention(device_type, precision)
    if attention == TORCH_VARLEN:
        attention = "torch's own FlashAttention 2, since no flash-attn package is installed"
    print(f"\nOn {settings.ranks} x {settings.cluster['device']}, in {precision}.", end=" ")
    print(f"The matmul rate is {rate / 1e9:,.0f} GFLOP/s. Padding-free peers attend with {attention}.")
    failed = []
    for title, job in jobs(settings, device_type).items():
        if re.search(settings.only, title):
            print(f"\n### {title}")
            with TemporaryDirectory() as folder:
                if not _compare(job, prepare_work(job, settings, precision, Path(folder)), settings, rate):
                    failed.append(title)
    if failed:
        raise SystemExit(f"a contender failed in: {'; '.join(failed)}")
