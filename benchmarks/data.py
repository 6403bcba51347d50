"""How the time before a run's first step, and its resident memory, grow with the data.

    python -m benchmarks.data MODEL DATA.jsonl --copies 100 1000

The model is only used for its tokenizer and config: it is shrunk, so that the data's cost is what shows.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer, LlamaConfig

from shardplan import compile_file


def measure(folder: Path, data: bytes, copies: int, ranks: int) -> tuple[float, float]:
    """Seconds until the first step's metrics are there, and the peak MiB of the largest process."""
    with (folder / "train.jsonl").open("wb") as file:
        file.writelines([data] * copies)
    spec = {
        "model": {"source": "model", "init": "random"},
        "cluster": {"device": "cpu", "devices_per_node": ranks},
        "precision": "fp32",
        "data": {"path": "train.jsonl"},
        "train": {"steps": 1, "batch_size": 2},
        "output": f"out-{copies}",
    }
    (folder / "job.json").write_text(json.dumps(spec))
    compile_file(folder / "job.json", folder / "plan.json").unwrap()
    metrics, started = folder / f"out-{copies}" / "metrics.jsonl", time.time()
    process = subprocess.Popen([sys.executable, "-m", "shardplan", "run", folder / "plan.json"])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the run failed")
    return metrics.stat().st_mtime - started, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--ranks", type=int, default=1)
    settings = parser.parse_args()
    data = settings.data.read_bytes().rstrip() + b"\n"
    with TemporaryDirectory() as name:
        tokenizer = AutoTokenizer.from_pretrained(settings.model)
        tokenizer.save_pretrained(Path(name, "model"))
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        LlamaConfig(vocab_size=len(tokenizer), **sizes).save_pretrained(Path(name, "model"))
        print("| Rows | File, MiB | Seconds to the first step | Peak resident, MiB |\n|---|---|---|---|")
        for copies in settings.copies:
            seconds, resident = measure(Path(name), data, copies, settings.ranks)
            rows = len(data.splitlines()) * copies
            print(f"| {rows:,} | {len(data) * copies / 2**20:.0f} | {seconds:.1f} | {resident:.0f} |", flush=True)


if __name__ == "__main__":
    main()
