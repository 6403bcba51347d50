"""Times each adapter scheme through the API, stage by stage, and then through `shardplan run`."""

import json
import re
import statistics
import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.examples import tokenised_rows, write_rows
from benchmarks.measure import SHARDPLAN, header, name_of, row, run, seconds_of, source_of, torchrun, write_spec
from shardplan import apply_plan, compile_file, export_model, load_checkpoint, load_plan, save_checkpoint
from shardplan.data.examples import Example, StepBatch
from shardplan.runtime.cpu.malloc import keep_freed_memory
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients

SCHEMES = {
    "none": {"scheme": "none"},
    "lora": {},
    "lora, merged": {"merge": True},
    "lora, dropout": {"dropout": 0.05},
    "lora, dora": {"dora": True},
    "qlora": {"scheme": "qlora"},
    "ia3": {"scheme": "ia3"},
    "ptuning": {"scheme": "ptuning"},
    "adapter": {"scheme": "adapter"},
    "mlp_head": {"scheme": "mlp_head"},
    "selective": {"scheme": "selective", "targets": ["attention"]},
}
# Full fine-tuning of the larger model needs more memory than a small machine has.
ON_THE_LARGER_MODEL = ("lora, merged", "qlora")


def _time_stages(file: Path, repeats: int) -> None:
    plan, folder = load_plan(file), file.parent
    rows = [json.loads(line) for line in (folder / "data.jsonl").read_text().splitlines()]
    batch = StepBatch.of([Example(each["input_ids"], each["labels"], each.get("label")) for each in rows])
    models = []
    times = [seconds_of(lambda: models.append(apply_plan(plan, folder)))]
    sharded, forward = models[0], objective_for(models[0])
    if plan.cluster.device_type == "cpu":
        keep_freed_memory()

    def step() -> None:
        accumulate_gradients(sharded, forward, batch)
        sharded.step()

    step()
    for work in (
        step,
        lambda: save_checkpoint(sharded, folder / "checkpoints", 1),
        lambda: load_checkpoint(sharded, folder / "checkpoints"),
        lambda: export_model(sharded, folder / "export", folder),
    ):
        times.append(statistics.median(seconds_of(work) for _ in range(repeats)))
    if sharded.ranks.rank == 0:
        print(json.dumps([sum(batch.lengths), *times]))


def _report_scheme(model: str, name: str, settings: Namespace, folder: Path) -> None:
    extra, examples = {"label": 1.0} if name == "mlp_head" else {}, settings.batch_size // 2
    rows = tokenised_rows(settings.data, model, examples, settings.max_length, folder)
    data = write_rows(folder / "data.jsonl", [each | extra for each in rows])
    spec = write_spec(
        folder / "spec.json",
        model={"source": source_of(model)},
        cluster=settings.cluster,
        adapter=SCHEMES[name],
        data={"path": data, "max_length": settings.max_length},
        train={"batch_size": examples, "steps": 1},
        output="run",
    )
    compile_file(spec, plan := folder / "plan.json").unwrap()
    printed = run(*torchrun(settings.ranks, "-m", __name__, plan, settings.repeats))
    tokens, load, step, *rest = json.loads(printed.splitlines()[-1])
    whole = seconds_of(lambda: run(*SHARDPLAN, "run", plan))
    row(name_of(model), name, f"{tokens / step:.0f}", *(f"{seconds:.1f}" for seconds in (load, *rest, whole)))


def report(settings: Namespace) -> None:
    header("Model", "Scheme", "Tokens/s", "Load, s", "Save, s", "Resume, s", "Export, s", "A `run` of one step, s")
    for model, names in ((settings.model, SCHEMES), (settings.moe, ON_THE_LARGER_MODEL)):
        for name in (each for each in names if re.search(settings.only, f"{model} {each}")):
            with TemporaryDirectory() as folder:
                _report_scheme(model, name, settings, Path(folder))


if __name__ == "__main__":
    _time_stages(Path(sys.argv[1]), int(sys.argv[2]))
