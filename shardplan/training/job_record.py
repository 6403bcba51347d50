"""The record of which job an output folder belongs to, and how two such records differ."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from shardplan.compiler.identity import TOKEN_ROWS_SETTING, JobSettings, settings_outside_job_id
from shardplan.schemas.graph.sources import HubSource
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import RunRecord
from shardplan.schemas.spec.data import HUB_PREFIX

_MOST_DIFFERENCES_SHOWN = 4


def _flattened(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flattened(inner, f"{path}.{key}" if path else key)
    elif value is not None:
        text = value if isinstance(value, str) else json.dumps(value)
        yield path, text if len(text) <= 100 else f"#{hashlib.sha256(text.encode()).hexdigest()[:12]}"


def job_of(plan: Plan, plan_folder: Path, output: Path) -> RunRecord:
    """The settings that the job id hashes, each under its place in the spec."""

    def from_output(path: str) -> str:
        is_remote = path.startswith((HUB_PREFIX, "~/"))
        return path if is_remote else os.path.relpath((plan_folder / path).resolve(), output.resolve())

    settings = JobSettings.of(plan).content()
    source = plan.model.source
    settings["model"] = {
        "source": f"{source.id}@{source.revision}" if isinstance(source, HubSource) else from_output(source.path),
        "init": plan.model.init,
        "config": plan.model.config,
    }
    adapters = settings.pop("adapters")
    settings["adapter"] = adapters[0] if len(adapters) == 1 else dict(enumerate(adapters))
    settings["train"] = settings.pop("training")
    data = settings["data"]
    for each in data.get("sources", [data]):
        each["path"] = from_output(each["path"])
    data["sources"] = dict(enumerate(data.get("sources", ())))
    data["max_length"] = settings["train"].pop("max_length")
    data["eval"] = {"fraction": data.pop("held_out"), "rows": data.pop("held_out_rows", None)}
    return RunRecord(
        job_id=plan.job_id, settings=dict(_flattened(settings, "")), outside_job_id=settings_outside_job_id(plan)
    )


def _changes(before: Mapping[str, str], after: Mapping[str, str], keys: Iterable[str]) -> str:
    found = [
        f"{key} was {before.get(key, 'not set')} and is {after.get(key, 'not set')}"
        for key in keys
        if before.get(key) != after.get(key)
    ]
    more = len(found) - _MOST_DIFFERENCES_SHOWN
    return "; ".join(found[:_MOST_DIFFERENCES_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def token_rows_difference(recorded: RunRecord, plan: Plan) -> str | None:
    """None if the plan trains the rows of the same tokens as the recorded job did."""
    return _changes(recorded.outside_job_id, settings_outside_job_id(plan), keys=[TOKEN_ROWS_SETTING]) or None


def experts_hint(recorded: RunRecord, current: RunRecord) -> str | None:
    """How a spec that quantises experts continues a QLoRA job that left them at full width."""
    for key in current.settings.keys() - recorded.settings.keys():
        adapter, _, name = key.rpartition(".")
        if name == "quantized_experts" and recorded.settings.get(f"{adapter}.scheme", "qlora") == "qlora":
            return "that job kept its experts at full width: to go on with it, give the adapter quantize_experts: false"
    return None


def describe_difference(recorded: RunRecord, current: RunRecord) -> str | None:
    """None if both are the same job on the same data."""
    if recorded.job_id != current.job_id:
        changes = _changes(recorded.settings, current.settings, keys={**recorded.settings, **current.settings})
        return changes or "the spec writes the path of the model or the data in another way"
    if current.tokens is not None and recorded.tokens != current.tokens:
        return "the data's rows or the tokenizer have changed"
    keys = dict.fromkeys((*recorded.outside_job_id, TOKEN_ROWS_SETTING))
    return _changes(recorded.outside_job_id, current.outside_job_id, keys) or None
