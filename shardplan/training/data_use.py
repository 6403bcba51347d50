"""Gives a plan the stop tokens and the template that its data used, which are what an export must hold."""

from collections.abc import Sequence

from shardplan.data.chat.builtin import ALPACA
from shardplan.schemas.graph.tokenizer import ChatTemplate, PlannedTokenizer, TokenizerRequest
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import DataUse, PreparedData
from shardplan.schemas.spec.tokenizer import TokenizerSettings


def _with_taught_stops(plan: Plan, labelled: set[int]) -> Plan:
    tokenizer, request = plan.tokenizer, plan.tokenizer_request
    if tokenizer is None:
        return plan
    kept = {*tokenizer.base_stop_ids, *labelled, tokenizer.eos_id if request and request.settings.eos_token else None}
    stop_ids = tuple(each for each in tokenizer.stop_ids if each in kept)
    return Plan(
        **plan.fields_except("tokenizer"),
        tokenizer=PlannedTokenizer(**tokenizer.fields_except("stop_ids"), stop_ids=stop_ids),
    )


def _with_alpaca_template(plan: Plan) -> Plan:
    """Where Alpaca rows fell back on the built-in template, the export gets it, as if the spec had named it."""
    if plan.tokenizer is None or plan.tokenizer.templates:
        return plan
    templates = (ChatTemplate(text=ALPACA.text, probe=None),)
    return Plan(
        **plan.fields_except("tokenizer", "tokenizer_request"),
        tokenizer=PlannedTokenizer(**plan.tokenizer.fields_except("templates"), templates=templates),
        tokenizer_request=plan.tokenizer_request or TokenizerRequest(settings=TokenizerSettings(), folder="."),
    )


def data_use_of(sources: Sequence[PreparedData]) -> DataUse:
    labelled = {token for each in sources for token in each.labelled_ids}
    return DataUse(labelled_ids=tuple(sorted(labelled)), has_instructions=any(each.instructions for each in sources))


def as_used(plan: Plan, use: DataUse) -> Plan:
    return _with_taught_stops(_with_alpaca_template(plan) if use.has_instructions else plan, set(use.labelled_ids))
