"""A plan's two identities: the job id, which hashes its maths, and the fingerprint, which hashes all that runs.

A field at its default is not hashed, so a new optional field changes the identity of no job that leaves it alone.
For the same reason a released default must never change.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic.fields import FieldInfo

from shardplan.schemas.base import Frozen, Unhashed
from shardplan.schemas.graph.sources import Source
from shardplan.schemas.objectives import Diffusion, Objective
from shardplan.schemas.optimizers import AdamW, Sgd
from shardplan.schemas.plan import Plan, ServingPlan
from shardplan.schemas.plan.adapters import (
    Resolved,
    ResolvedAdapter,
    ResolvedLora,
    Scaled,
    spec_adapters,
    token_rows_in,
)
from shardplan.schemas.plan.training import PlannedData, Training
from shardplan.schemas.precision import Precision
from shardplan.schemas.spec.data import Columns
from shardplan.schemas.spec.tokenizer import TokenizerSettings
from shardplan.schemas.spec.train import Clip, Schedule

AnyPlan = TypeVar("AnyPlan", Plan, ServingPlan)

_ADAPTER_FIELDS = ("init_from", "weights", "ties")
_LORA_FIELDS = ("rslora", "dora", "split", "same_input", "position_strategy", "positioned", "experts", "quantized")
# The job ids of format 1 hashed these fields even at their defaults, and so they always will. Add nothing here.
_ALWAYS_IN_JOB_ID: Mapping[type[Frozen], tuple[str, ...]] = {
    AdamW: ("betas", "eps", "weight_decay"),
    Sgd: ("momentum", "weight_decay"),
    Schedule: ("name", "warmup_steps", "warmup_ratio"),
    Clip: ("max_norm", "norm_type"),
    Columns: ("text", "prompt", "completion", "messages", "input_ids", "labels", "label"),
    Resolved: _ADAPTER_FIELDS,
    ResolvedLora: (*_LORA_FIELDS, "quantized_from"),
    Scaled: ("skipped", "repeats"),
}
# They did not hash these objectives, or these fields of them. Any other objective or field is hashed.
_NEVER_IN_JOB_ID = {"sft": {"name"}, "scoring": {"name", "outputs"}, "diffusion": {"name", "resolution"}}

_ALWAYS_HASHED = object()
TOKEN_ROWS_SETTING = "the set of trained token rows"
_MOST_IDS_SHOWN = 16


def _is_tag(field: FieldInfo) -> bool:
    """Whether the field says which member of a union the record is."""
    return get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1


@cache
def _hashed_fields(record: type[Frozen], for_job_id: bool) -> dict[str, object]:
    """The fields that are hashed, each with the value at which it is left out."""
    marks = set(Unhashed) if for_job_id else {Unhashed.COMMENTARY, Unhashed.GUARD}
    always = {name for base in record.__mro__ for name in _ALWAYS_IN_JOB_ID.get(base, ())} if for_job_id else set()
    hashed = {}
    for name, field in record.model_fields.items():
        if any(mark in field.metadata for mark in marks):
            continue
        has_default = not (field.is_required() or _is_tag(field) or name in always)
        hashed[name] = field.get_default(call_default_factory=True) if has_default else _ALWAYS_HASHED
    return hashed


def _hashed_json(value: object, for_job_id: bool, sort_keys: bool) -> str:
    def hashed_values(record: Frozen) -> dict[str, object]:
        values = vars(record)
        fields = _hashed_fields(type(record), for_job_id)
        return {
            name: values[name]
            for name, default in fields.items()
            if default is _ALWAYS_HASHED or values[name] != default
        }

    return json.dumps(value, sort_keys=sort_keys, separators=(",", ":"), default=hashed_values)


def digest(value: object) -> str:
    """The SHA-256 of a JSON value, which may hold records."""
    return hashlib.sha256(_hashed_json(value, for_job_id=False, sort_keys=True).encode()).hexdigest()


def fingerprint_of(plan: Plan | ServingPlan) -> str:
    return digest(plan)


def sealed(plan: AnyPlan) -> AnyPlan:
    """The plan with the fingerprint of its content."""
    return type(plan)(**plan.fields_except("fingerprint"), fingerprint=fingerprint_of(plan))


@dataclass(frozen=True)
class JobSettings:
    """The parts of a plan that the job id hashes. A new part that changes the result must be added here."""

    source: Source
    """Its `has_weights` is hashed even under `init: random`, as in format 1."""
    config: str
    init: str
    precision: Precision
    objective: Objective
    adapters: tuple[ResolvedAdapter, ...]
    """The token rows are not hashed: they depend on whether the model's weights could be read."""
    data: PlannedData | None
    training: Training
    tokenizer: TokenizerSettings
    """The spec's section, and not what inspection found."""

    @classmethod
    def of(cls, plan: Plan) -> "JobSettings":
        """With the paths as the plan has them. The job id is taken with the paths as the spec wrote them."""
        return cls(
            source=plan.model.source,
            config=plan.model.config,
            init=plan.model.init,
            precision=plan.precision,
            objective=plan.objective,
            adapters=plan.adapters,
            data=plan.data,
            training=plan.training,
            tokenizer=plan.tokenizer_request.settings if plan.tokenizer_request else TokenizerSettings(),
        )

    def content(self) -> dict[str, Any]:
        """The JSON that the job id hashes, with each record's keys in the order of its fields."""
        sections: dict[str, object] = {
            "model": [self.source, self.config, self.init],
            "precision": self.precision,
            "objective": self.objective,
            "adapters": spec_adapters(self.adapters),
            "data": self.data,
            "training": self.training,
        }
        if self.tokenizer != TokenizerSettings():
            sections["tokenizer"] = self.tokenizer
        content: dict[str, Any] = json.loads(_hashed_json(sections, for_job_id=True, sort_keys=False))
        if self.data is not None:
            content["data"]["held_out"] = self.data.eval.fraction if self.data.eval else None
            if self.data.eval and self.data.eval.rows:
                content["data"]["held_out_rows"] = self.data.eval.rows
        if content["objective"].keys() <= _NEVER_IN_JOB_ID.get(self.objective.name, set()):
            del content["objective"]
        return content

    def job_id(self) -> str:
        return digest(self.content())


def settings_outside_job_id(plan: Plan) -> dict[str, str]:
    """Settings that change the result, and that the job id leaves out. Runs compare them separately."""
    settings = {}
    if isinstance(plan.objective, Diffusion):
        settings["data.resolution"] = str(plan.objective.resolution or "not set")
    adapters = spec_adapters(plan.adapters)
    initialized = {name for adapter in adapters if adapter.init_from is None for name in adapter.weights}
    if initialized:
        origins = {each.name: each.origin for each in plan.layout.parameters if each.name in initialized}
        settings["the adapter's initialisation"] = f"#{digest(origins)[:12]}"
    if rows := token_rows_in(plan.adapters):
        is_short = len(rows.ids) <= _MOST_IDS_SHOWN
        settings[TOKEN_ROWS_SETTING] = str(list(rows.ids)) if is_short else f"#{digest(rows.ids)[:12]}"
    return settings
