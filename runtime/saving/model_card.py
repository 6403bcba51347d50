"""The README.md of an export. It names a local file or folder only by the last part of its path."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from shardplan.files.quoting import yaml_quoted
from shardplan.runtime.saving.load_example import load_example
from shardplan.schemas.graph.sources import HubSource
from shardplan.schemas.objectives import Diffusion, OnPreferences
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import (
    ResolvedAdapter,
    ResolvedBottleneck,
    ResolvedLora,
    ResolvedTokenRows,
    spec_adapters,
    tunes_whole_model,
)
from shardplan.schemas.runs import Results
from shardplan.schemas.spec.data import HUB_PREFIX, HubDataset, RowSource

_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
_PIPELINES = {"scoring": "text-classification", "reward": "text-classification", "diffusion": "text-to-image"}


def _code(text: str) -> str:
    """A Markdown code span, inside which no text is markup."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    fence = "`" * (max(map(len, re.findall("`+", shown)), default=0) + 1)
    return f"{fence} {shown} {fence}" if "`" in shown else f"`{shown}`"


def _local(path: str) -> str:
    name = PurePath(path).name
    return "a local folder" if name in ("", "..") else f"{_code(name)} (local)"


def _hub_name(source: RowSource) -> str | None:
    """With its `@revision`, if it has one."""
    is_on_hub = source.path.startswith(HUB_PREFIX)
    return source.path.removeprefix(HUB_PREFIX).removeprefix("datasets/") if is_on_hub else None


def _dataset_id(source: RowSource) -> str | None:
    name = HubDataset.at(_hub_name(source) or "").name
    return name if _HUB_ID.fullmatch(name) else None


def _front_matter(plan: Plan, library: str) -> Iterator[str]:
    source = plan.model.source
    yield f"library_name: {library}"
    if isinstance(source, HubSource) and plan.model.init == "pretrained":
        yield f"base_model: {yaml_quoted(source.id)}"
    datasets = filter(None, map(_dataset_id, plan.data.training_sources if plan.data else ()))
    if listed := ", ".join(map(yaml_quoted, dict.fromkeys(datasets))):
        yield f"datasets: [{listed}]"
    if not plan.model.own_module:
        yield f"pipeline_tag: {_PIPELINES.get(plan.objective.name, 'text-generation')}"
    yield f"tags: [{', '.join(['shardplan', *(adapter.scheme for adapter in spec_adapters(plan.adapters))])}]"


def _base(plan: Plan) -> str:
    source = plan.model.source
    if plan.model.init == "random":
        return "the module's own initial weights" if plan.model.own_module else "random weights"
    if isinstance(source, HubSource):
        return f"{_code(source.id)} at revision {_code(source.revision)}"
    return _local(source.path)


def _adapter(adapter: ResolvedAdapter) -> str:
    if isinstance(adapter, ResolvedTokenRows):
        return f"the rows of {len(adapter.ids):,} of the tokens"
    if isinstance(adapter, ResolvedLora):
        options = [f"rank {adapter.rank}", f"alpha {adapter.alpha:g}"]
        options += [name for name, is_on in (("DoRA", adapter.dora), ("rsLoRA", adapter.rslora)) if is_on]
        if adapter.quantized_as != "nf4":
            options.append(f"base in {adapter.quantized_as}")
        if adapter.quantized_experts:
            options.append("quantised experts")
        return f"{adapter.scheme} ({', '.join(options)})"
    return f"{adapter.scheme} (rank {adapter.rank})" if isinstance(adapter, ResolvedBottleneck) else adapter.scheme


def _data(source: RowSource) -> str:
    name = _hub_name(source)
    parts = [_code(name) if name else _local(source.path)]
    parts += [f"{key} {_code(text)}" for key, text in (("subset", source.subset), ("split", source.split)) if text]
    if source.limit:
        parts.append(f"the first {source.limit:,} rows")
    return ", ".join(parts)


def _training(plan: Plan) -> Iterator[str]:
    """Nothing about the cluster or the layout, which do not change the result."""
    training, summary = plan.training, plan.summary
    yield f"Started from: {_base(plan)}"
    methods = [*(["full fine-tuning"] if tunes_whole_model(plan.adapters) else []), *map(_adapter, plan.adapters)]
    yield f"Method: {', '.join(methods)}"
    if isinstance(plan.objective, OnPreferences):
        settings = ", ".join(f"{key} {value}" for key, value in plan.objective if key != "name" and value)
        yield f"Objective: {plan.objective.name}" + (f" ({settings})" if settings else "")
    yield f"Trained parameters: {summary.trainable_parameters:,}, on a model of {summary.base_parameters:,}"
    if plan.data:
        yield from (f"Data: {_data(source)}" for source in plan.data.training_sources)
        size = (
            f"{training.batch_size:,} {training.unit}"
            if training.batch_size
            else f"up to {training.step_tokens:,} tokens"
        )
        length = f", with at most {training.max_length:,} tokens in an example"
        yield f"Batch: {size}{'' if isinstance(plan.objective, Diffusion) else length}"
    rate = f"a learning rate of {training.learning_rate:g} and a {training.schedule.name} schedule"
    yield f"Optimizer: {training.optimizer.name}, with {rate}"
    rounding = ", with weights in bf16 and stochastic rounding" if plan.dtypes.storage == "bf16" else ""
    yield f"Precision: {plan.precision}{rounding}"
    yield f"Seed: {training.seed}"
    yield f"Job id: {_code(plan.job_id)}"


def _results(results: Results) -> Iterator[str]:
    yield f"Steps: {results.step:,}"
    for label, loss in (
        ("Training loss at the first step", results.first_loss),
        (f"Training loss at step {results.step:,}", results.loss),
        (f"Evaluation loss at step {results.step:,}", results.eval_loss),
    ):
        if loss is not None:
            yield f"{label}: {loss:.4f}"


def _contents(plan: Plan, unbuilt: int) -> str:
    if tunes_whole_model(plan.adapters):
        text = "This folder holds the whole model."
    elif any(adapter.merge for adapter in plan.adapters):
        text = "This folder holds the whole model, with the adapter merged in. The adapter alone is in `adapter/`."
    else:
        text = "This folder holds an adapter, which needs the model that it started from."
    if unbuilt:
        text += f" Training did not use {unbuilt:,} of the source's tensors, which are kept untrained."
    return text


def _bullets(lines: Iterator[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def model_card(plan: Plan, results: Results | None, folder: Path, unbuilt: int) -> str | None:
    """For the export in `folder`, which took `unbuilt` tensors straight from the source. None for bare tensors."""
    example = load_example(plan, folder)
    if example is None:
        return None
    blocks = [
        "\n".join(["---", *_front_matter(plan, example.library), "---"]),
        f"# {_code(plan.model.architecture)}, trained with shardplan",
        _contents(plan, unbuilt),
        "## Loading",
        f"```python\n{example.code}\n```",
        "## Training",
        _bullets(_training(plan)),
    ]
    if results:
        blocks += ["## Results", _bullets(_results(results))]
    return "\n\n".join(blocks) + "\n"
