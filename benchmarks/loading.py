"""The time and the host memory that each rank takes to load a sharded model."""

import json
import re
import statistics
import sys
import threading
import time
from argparse import Namespace

from benchmarks.measure import MIB, header, memory_status, name_of, row, run, source_of, torchrun


def own_memory() -> int:
    """Without the pages of mapped files, which ranks share and the system can drop."""
    return memory_status("RssAnon")


def _load(loader: str, model: str, cluster: dict) -> None:
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, DistributedConfig

    from shardplan import Spec, apply_plan, compile_spec

    ranks = cluster["devices_per_node"]
    job = {"model": {"source": source_of(model)}, "cluster": cluster, "parallel": {"shard": ranks}}
    plan = compile_spec(Spec.model_validate(job | {"adapter": {"targets": ["attention"]}})).unwrap()
    seen, done = [own_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(own_memory())

    threading.Thread(target=watch).start()
    started = time.perf_counter()
    if loader == "shardplan":
        loaded = apply_plan(plan).module
    else:
        layout = DistributedConfig(fsdp_size=ranks)
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, distributed_config=layout)
    # transformers leaves some weights in their files until they are first read.
    sum(getattr(each, "_local_tensor", each).detach().sum().item() for each in loaded.parameters())
    seconds = time.perf_counter() - started
    done.set()
    if dist.get_rank() == 0:
        print(json.dumps([seconds, max(*seen, own_memory()) - seen[0], 2 * plan.summary.base_parameters]))
    dist.destroy_process_group()


def report(settings: Namespace) -> None:
    header("Model", f"Loader, shard {settings.ranks}", "Seconds", "A rank's peak, MiB", "Share of the model")
    for model in (each for each in (settings.model, settings.moe) if re.search(settings.only, each)):
        loaders = ("shardplan", "transformers")[: 1 + (settings.ranks > 1)]
        given = [json.dumps([loader, model, settings.cluster]) for loader in loaders]
        rounds = [
            [json.loads(run(*torchrun(settings.ranks, "-m", __name__, each)).splitlines()[-1]) for each in given]
            for _ in range(settings.repeats)
        ]
        for loader, runs in zip(loaders, zip(*rounds, strict=True), strict=True):
            seconds, peak, whole = map(statistics.median, zip(*runs, strict=True))
            row(name_of(model), loader, f"{seconds:.1f}", f"{peak / MIB:.0f}", f"{peak / whole:.2f}")


if __name__ == "__main__":
    _load(*json.loads(sys.argv[1]))
