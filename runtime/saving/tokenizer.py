"""Writes the tokenizer beside an export, as the job set it up, with the stop tokens that it taught."""

import json
from contextlib import suppress
from pathlib import Path

from shardplan.files.companions import copy_companions, copy_named_code
from shardplan.files.model_files import GENERATION_CONFIG
from shardplan.files.tokenizer_files import TokenizerFiles
from shardplan.schemas.graph.tokenizer import PlannedTokenizer
from shardplan.schemas.plan import Plan


def _save_changed(plan: Plan, tokenizer: PlannedTokenizer, plan_folder: Path, folder: Path) -> None:
    loaded = TokenizerFiles.of(plan, plan_folder).load(tokenizer.new_tokens)
    templates = {each.name: each.text for each in tokenizer.templates}
    loaded.chat_template = templates["default"] if templates.keys() == {"default"} else templates or None
    loaded.eos_token = dict(tokenizer.special_tokens).get("eos_token")
    loaded.save_pretrained(folder)


def _write_stops(plan: Plan, tokenizer: PlannedTokenizer, folder: Path) -> None:
    """`generate` and the engines read them from the generation config."""
    config = json.loads(plan.model.config)
    settings = {key: config[key] for key in ("bos_token_id", "pad_token_id") if config.get(key) is not None}
    with suppress(OSError, ValueError):
        settings = json.loads((folder / GENERATION_CONFIG).read_bytes())
    settings.pop("_from_model_config", None)  # or transformers may take the config's stops again
    settings["eos_token_id"] = list(tokenizer.stop_ids)
    (folder / GENERATION_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def write_companions(plan: Plan, plan_folder: Path, folder: Path) -> None:
    """The files of the model's folder besides its config and weights. Call it after the config is written."""
    tokenizer = plan.tokenizer
    changed = tokenizer if plan.tokenizer_request else None
    has_source = not (plan.model.own_module and plan.model.init == "random")
    if changed:
        _save_changed(plan, changed, plan_folder, folder)
    if has_source:
        keeps_template = not (plan.tokenizer_request and plan.tokenizer_request.settings.chat_template)
        copy_companions(plan.model.source, plan_folder, folder, changed is None, keeps_template)
        copy_named_code(plan.model.source, plan_folder, folder)
    if tokenizer and tokenizer.source:
        copy_named_code(tokenizer.source, plan_folder, folder)
    if tokenizer and set(tokenizer.stop_ids) != set(tokenizer.base_stop_ids):
        _write_stops(plan, tokenizer, folder)
