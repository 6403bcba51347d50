"""Rows a second and peak memory of `shardplan prepare`, beside TRL's own preparation on the same cores.

    pip install trl
    python -m benchmarks.data MODEL DATA.jsonl --rows 10000 100000

DATA has `prompt` and `completion`, from which each kind of row is made. Only the model's tokenizer is used.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from transformers import AutoTokenizer, LlamaConfig

from benchmarks.measure import SHARDPLAN, header, row, run, write_spec
from shardplan import compile_file
from shardplan.files.cores import usable_cores

# TRL needs the marks, to label only the assistant's turns.
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
# For each kind of row: its column, and how many of the data's pairs make one.
_KINDS = {"text": ("text", 1), "long text": ("text", 20), "chat": ("messages", 1), "chat, 5 turns": ("messages", 5)}


def _rows(pairs: list[dict[str, str]], column: str, size: int) -> Iterator[dict[str, object]]:
    endless = itertools.cycle(pairs)
    while True:
        taken = list(itertools.islice(endless, size))
        if column == "text":
            yield {"text": "\n\n".join(each["prompt"] + each["completion"] for each in taken)}
        else:
            turns = [(("user", each["prompt"]), ("assistant", each["completion"].strip())) for each in taken]
            yield {"messages": [{"role": role, "content": text} for turn in turns for role, text in turn]}


def _prepare(folder: Path) -> tuple[float, float]:
    """The seconds of the whole command, and the peak MiB of all its processes."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    started = time.perf_counter()
    peak = 0
    with psutil.Popen([*SHARDPLAN, "prepare", folder / "plan.json"], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
            time.sleep(0.05)
    if process.returncode:
        sys.exit("prepare failed")
    return time.perf_counter() - started, peak / 2**20


def _write_model(source: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = _TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=2**15, **sizes).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--rows", type=int, nargs="+", default=[100_000], help="of one pair each; longer rows are fewer"
    )
    settings = parser.parse_args()
    pairs = [json.loads(line) for line in settings.data.read_text().splitlines()]
    with TemporaryDirectory() as name:
        folder, file = Path(name), Path(name, "rows.jsonl")
        _write_model(settings.model, folder / "model")
        spec = write_spec(
            folder / "job.json",
            model={"source": "model", "init": "random"},
            cluster={"device": "cpu"},
            data={"path": file.name, "max_length": 2**15},
            output="out",
        )
        compile_file(spec, folder / "plan.json").unwrap()
        header("Kind", "Rows", "MiB", "shardplan, rows/s", "TRL, rows/s", "Ratio", "Peak resident, MiB")
        for (kind, (column, size)), total in itertools.product(_KINDS.items(), settings.rows):
            count = total // size
            with file.open("w") as lines:
                lines.writelines(
                    json.dumps(each) + "\n" for each in itertools.islice(_rows(pairs, column, size), count)
                )
            seconds, resident = _prepare(folder)
            peer = min(
                float(run(sys.executable, "-m", "benchmarks.trl_peer", folder / "model", file, processes).split()[-1])
                for processes in {1, usable_cores()}
            )
            rates = (f"{count / each:,.0f}" for each in (seconds, peer))
            row(
                kind,
                f"{count:,}",
                round(file.stat().st_size / 2**20),
                *rates,
                f"{peer / seconds:.1f}x",
                round(resident),
            )


if __name__ == "__main__":
    main()
