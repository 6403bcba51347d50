"""axolotl's datasets and tokenizer."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shardplan.compiler.wording import suggest
from shardplan.files.importers.recipes.axolotl.formats import (
    KTO_FORMATS,
    PAIR_FORMATS,
    SFT_FORMATS,
    Columns,
    own_preference_format,
    own_sft_format,
)
from shardplan.files.importers.recipes.axolotl.keys import DATASET_KEYS, SPECIAL_TOKEN_KEYS
from shardplan.files.importers.recipes.section import RecipeSection
from shardplan.files.importers.recipes.sources import (
    USUAL_ROLES,
    Dataset,
    datasets_at,
    message_columns,
    put_evaluation_data,
    put_held_out,
    put_training_data,
    warn_of_streaming,
    with_split,
)
from shardplan.files.importers.recipes.templates import AXOLOTL_TEMPLATES, named_template, put_template
from shardplan.files.importers.translation import as_list
from shardplan.files.text import read_text

_OWN_TEMPLATE = "tokenizer_default"
_FALLBACK = "tokenizer_default_fallback_"
_OVERFLOWS = {"drop": "drop", "truncate": "truncate", "raise": "drop"}


class _Rows(NamedTuple):
    """What a dataset's type makes of its rows."""

    columns: Columns
    is_text: bool = False
    is_chat: bool = False
    template: str | None = None
    """Set by the type itself."""


class _Read(NamedTuple):
    section: RecipeSection
    rows: _Rows
    datasets: list[Dataset]


def _message_columns(section: RecipeSection) -> Columns:
    mappings, named = section.section("message_property_mappings"), section.section("roles")
    role = mappings.text("role") or section.text("message_field_role") or "role"
    content = mappings.text("content") or section.text("message_field_content") or "content"
    for ours, theirs in mappings.options.items():
        if ours != theirs:
            mappings.refuse(ours, "shardplan renames only a message's role and content", "rename that key in the data")
    roles = {theirs: ours for ours in list(named.options) for theirs in named.names(ours)}
    trained = section.names("roles_to_train")
    if ("roles_to_train" in section.written and not trained) or not all(
        roles.get(name, name) in USUAL_ROLES["assistant"] for name in trained
    ):
        why = "shardplan trains the assistant's turns, or else every token"
        section.refuse("roles_to_train", why, "list only assistant, or set train_on_inputs")
    return message_columns(role, content, roles)


def _chat(section: RecipeSection) -> _Rows:
    columns: Columns = {"messages": section.text("field_messages") or "messages", "system": "system"}
    columns["tools"] = section.text("field_tools") or "tools"
    return _Rows(columns | _message_columns(section) | {"others": "ignore"}, is_chat=True)


def _text(section: RecipeSection) -> _Rows:
    return _Rows(
        {"text": section.text("field") or section.text("text_column") or "text", "others": "ignore"}, is_text=True
    )


def _sides(section: RecipeSection) -> Columns:
    sides: Columns = {name: section.text(f"field_{name}") or name for name in ("chosen", "rejected")}
    return sides | _message_columns(section) | {"others": "ignore"}


def _prompted_pair(section: RecipeSection) -> _Rows:
    """The prompt is messages or a user's text, so naming it the instruction covers both."""
    return _Rows({"instruction": section.text("field_messages") or "messages"} | _sides(section), is_chat=True)


def _fixed(rows: _Rows) -> Callable[[RecipeSection], _Rows]:
    return lambda _: rows


def _formats(formats: Mapping[str, Columns]) -> dict[str, Callable[[RecipeSection], _Rows]]:
    return {name: _fixed(_Rows(columns)) for name, columns in formats.items()}


_WHOLE_SIDES: Columns = {"chosen": "chosen", "rejected": "rejected", "others": "ignore"}
_AS_THEY_ARE = {"": _fixed(_Rows({})), "passthrough.default": _fixed(_Rows({}))}
_SFT_TYPES = {
    "": _fixed(_Rows({})),
    "chat_template": _chat,
    "completion": _text,
    "pretrain": _text,
    **_formats(SFT_FORMATS),
}
_PAIR_TYPES = {
    **_AS_THEY_ARE,
    **_formats(PAIR_FORMATS),
    "chat_template.default": _prompted_pair,
    "chat_template.argilla_chat": lambda section: _Rows(_sides(section), is_chat=True),
    "chat_template.argilla": _fixed(_Rows({"system": "system"} | _WHOLE_SIDES, is_chat=True)),
    **{
        f"{template}.{layout}": _fixed(_Rows(system | _WHOLE_SIDES, is_chat=True, template=template))
        for template in ("chatml", "llama3")
        for layout, system in (("argilla_chat", Columns()), ("ultra", Columns(system="system")))
    },
}
_TYPES = {
    "sft": _SFT_TYPES,
    "kto": {
        **_AS_THEY_ARE,
        **_formats(KTO_FORMATS),
        **{
            f"{template}.argilla_chat": _fixed(
                _Rows({"messages": "completion", "label": "label", "others": "ignore"}, is_chat=True, template=template)
            )
            for template in ("chatml", "llama3")
        },
    },
    "reward": {
        "bradley_terry.chat_template": _fixed(
            _Rows({"instruction": "input", "system": "system"} | _WHOLE_SIDES, is_chat=True)
        )
    },
}


def _rows(section: RecipeSection, default_type: str) -> _Rows:
    objective = section.draft.objective
    if isinstance(section.options.get("type"), Mapping):
        own = section.section("type")
        return _Rows(own_sft_format(own) if objective == "sft" else own_preference_format(own, objective == "kto"))
    types, name = _TYPES.get(objective, _PAIR_TYPES), section.text("type") or default_type
    if read := types.get(name) or types.get(f"{name}.default"):
        return read(section)
    hint = suggest(name, filter(None, types), "convert the data to messages, or give type a format of its own")
    section.refuse("type", f"shardplan has no dataset type {name[:80] or 'of that kind'} for {objective}", hint)
    return _Rows({})


def _read(section: RecipeSection, default_type: str = "") -> _Read:
    rows = _rows(section, default_type)
    found = datasets_at(section, "path", revision=section.text("revision"), files_in_folder=False)
    found, subset = with_split(found, "split", section.text("split")), section.text("name")
    datasets = [
        each.with_option("subset", "name", subset).with_option("columns", "type", rows.columns) for each in found
    ]
    return _Read(section, rows, datasets)


def _put_template(section: RecipeSection, key: str, name: str, jinja: str | None) -> None:
    if name == "jinja" or (jinja and name == _OWN_TEMPLATE):
        section.require("chat_template_jinja")
        text = read_text(Path(jinja)) if jinja and os.path.isfile(jinja) else jinja  # noqa: PTH113 (never raises)
        section.put("tokenizer.chat_template", "chat_template_jinja", text)
    elif name.startswith(_FALLBACK):
        fallback = named_template(section, key, name.removeprefix(_FALLBACK), AXOLOTL_TEMPLATES).fallback
        section.put("tokenizer.own_template", key, True)
        section.put("tokenizer.chat_template", key, fallback)
    elif name != _OWN_TEMPLATE:
        put_template(section, key, name, named_template(section, key, name, AXOLOTL_TEMPLATES))


def _translate_template(recipe: RecipeSection, chats: Sequence[_Read]) -> None:
    """A dataset's template comes before the recipe's. All must agree."""
    chosen: dict[tuple[str, str | None], tuple[RecipeSection, str]] = {}
    of_recipe = (recipe.text("chat_template") or _OWN_TEMPLATE, recipe.text("chat_template_jinja"))
    for section, rows, _ in chats:
        if rows.template:
            chosen[rows.template, None] = section, "type"
        elif section.written.isdisjoint(("chat_template", "chat_template_jinja")):
            chosen[of_recipe] = recipe, "chat_template"
        else:
            chosen[section.text("chat_template") or "jinja", section.text("chat_template_jinja")] = (
                section,
                "chat_template",
            )
    (template, (section, key)), *others = chosen.items()
    _put_template(section, key, *template)
    for _, (section, key) in others:
        section.refuse(key, "shardplan has one chat template for all datasets", "give them the same")
    recipe.copy("tokenizer.template_options", "chat_template_kwargs")
    if recipe.flag("tokenizer_use_mistral_common"):
        how = "conversations are written by the model's Jinja template"
        recipe.differs("tokenizer_use_mistral_common", how, "read them in `shardplan preview`")


def _translate_dropped_system(chats: Sequence[_Read]) -> None:
    dropping = [each.section for each in chats if each.section.flag("drop_system_message")]
    if dropping and len(dropping) < len(chats):
        dropping[0].refuse(
            "drop_system_message", "shardplan has one setting for all datasets", "set it in all, or none"
        )
    elif dropping:
        dropping[0].put("data.drop_system", "drop_system_message", True, is_copy=True)


def _translate_tokens(recipe: RecipeSection, writes_bos: bool) -> None:
    recipe.copy("tokenizer.source", "tokenizer_config")
    special = recipe.section("special_tokens")
    special.copy("tokenizer.eos_token", "eos_token")
    if writes_bos:
        special.copy("tokenizer.bos_token", "bos_token")
    more = special.names("additional_special_tokens")
    key = "tokens" if "tokens" in recipe.written else "special_tokens"
    recipe.put("tokenizer.add_tokens", key, list(dict.fromkeys(more + recipe.names("tokens"))) or None, is_copy=True)
    special.finish(SPECIAL_TOKEN_KEYS)


def _translate_length(recipe: RecipeSection, rows: Sequence[_Rows]) -> None:
    """axolotl splits plain text, whatever `excess_length_strategy` says."""
    recipe.copy("data.max_length", "sequence_len", 512)
    recipe.put("data.min_length", "min_sample_len", recipe.count_if_on("min_sample_len"), is_copy=True)
    texts = [each for each in rows if each.is_text]
    if not texts:
        if recipe.options.get("excess_length_strategy") == "raise":
            recipe.differs("excess_length_strategy", "a long example is dropped", "`shardplan preview` counts them")
        recipe.put(
            "data.overflow",
            "excess_length_strategy",
            recipe.choice("excess_length_strategy", _OVERFLOWS, "drop", "strategies"),
        )
    elif len(texts) < len(rows) and recipe.take("excess_length_strategy") != "truncate":
        how = "beside plain text, which is split, other long examples are truncated and not dropped"
        recipe.differs("sequence_len", how, "`shardplan preview` counts them")


def _training_data(recipe: RecipeSection) -> list[_Read]:
    if recipe.flag("streaming"):
        warn_of_streaming(recipe, "streaming")
    if not recipe.options.get("pretraining_dataset"):
        recipe.options["datasets"] = recipe.options.get("datasets") or [{}]
        return [_read(each) for each in recipe.sections("datasets")]
    warn_of_streaming(recipe, "pretraining_dataset")
    first, *others = as_list(recipe.options["pretraining_dataset"])
    if others:
        recipe.differs("pretraining_dataset", "only its first entry is read, as in axolotl", "list them in datasets")
    recipe.options["pretraining_dataset"] = [{"path": first} if isinstance(first, str) else first]
    if not recipe.flag("shuffle_merged_datasets", True):
        recipe.put("data.shuffle", "shuffle_merged_datasets", False)
    return [_read(each, "pretrain") for each in recipe.sections("pretraining_dataset")]


def _packs(recipe: RecipeSection) -> bool:
    packs = recipe.flag("sample_packing") and recipe.draft.objective == "sft"
    if packs or "pretraining_dataset" not in recipe.written:
        return packs
    recipe.put("data.overflow", "pretraining_dataset", "truncate", "pretraining_dataset without sample_packing")
    return recipe.flag("pretraining_sample_concatenation")


def translate_data(recipe: RecipeSection) -> bool:
    """Returns whether examples are packed."""
    training = _training_data(recipe)
    testing = [_read(each) for each in recipe.sections("test_datasets")]
    datasets = [dataset for each in training for dataset in each.datasets]
    put_training_data(datasets)
    put_evaluation_data(recipe, "test_datasets", [dataset for each in testing for dataset in each.datasets], datasets)
    if not testing:
        put_held_out(recipe, "val_set_size")
    _translate_length(recipe, [each.rows for each in training])
    recipe.put("data.deduplicate", "dataset_exact_deduplication", recipe.flag("dataset_exact_deduplication") or None)
    recipe.put("data.shuffle", "curriculum_sampling", False if recipe.flag("curriculum_sampling") else None)

    every = (*training, *testing)
    if chats := [each for each in every if each.rows.is_chat]:
        _translate_template(recipe, chats)
        _translate_dropped_system(chats)
    if recipe.draft.objective == "sft" and recipe.flag("train_on_inputs"):
        recipe.put("data.train_on", "train_on_inputs", "all")
        if chats:
            how = "the markup between a conversation's turns is trained too"
            recipe.differs("train_on_inputs", how, "read the labels in `shardplan preview`")
    is_chatml = len(chats) == len(every) and recipe.draft.get("tokenizer.chat_template") == "chatml"
    _translate_tokens(recipe, writes_bos=not is_chatml)
    for each in every:
        each.section.finish(DATASET_KEYS)
    return _packs(recipe)
