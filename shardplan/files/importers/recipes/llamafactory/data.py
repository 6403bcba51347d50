"""LLaMA-Factory's datasets, which `dataset_info.json` describes, and its template."""

import os
import posixpath
from collections.abc import Sequence

from shardplan.compiler.wording import suggest
from shardplan.files.importers.recipes.files import section_in_file
from shardplan.files.importers.recipes.llamafactory.keys import COLUMN_KEYS, DATASET_KEYS, TAG_KEYS
from shardplan.files.importers.recipes.section import RecipeSection
from shardplan.files.importers.recipes.sources import (
    Dataset,
    hub_path,
    message_columns,
    put_evaluation_data,
    put_held_out,
    put_training_data,
    warn_of_streaming,
    with_split,
)
from shardplan.files.importers.recipes.templates import LLAMAFACTORY_TEMPLATES, named_template, put_template
from shardplan.schemas import codes

# From LLaMA-Factory's name for each column to ours.
_OF_BOTH = {"system": "system", "tools": "tools"}
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output", "history": "history", **_OF_BOTH}
_SHAREGPT = {"messages": "messages", **_OF_BOTH}
_FORMATS = {"alpaca": _ALPACA, "sharegpt": _SHAREGPT, "openai": _SHAREGPT}
_DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "function_call",
    "system_tag": "system",
}
_MIXTURES = {"concat": False, "interleave_under": True, "interleave_over": True, "interleave_once": True}


def _names_for(entry: RecipeSection, is_text: bool) -> dict[str, str]:
    """The columns that this job reads."""
    names, objective = entry.choice("formatting", _FORMATS, "alpaca", "formats"), entry.draft.objective
    if entry.flag("ranking") != (objective not in ("sft", "kto")):
        entry.invalid(
            "ranking", f"does not suit the objective {objective}", "name another dataset, or change the stage"
        )
    if is_text:
        return {"prompt": "text"}
    if objective == "sft":
        return names
    if objective == "kto":
        return names | {"kto_tag": "label"}
    return {key: ours for key, ours in names.items() if key != "response"} | {
        "chosen": "chosen",
        "rejected": "rejected",
    }


def _columns(entry: RecipeSection, is_text: bool) -> dict[str, object]:
    """Only the columns that are named are read. Without `columns`, those are Alpaca's or ShareGPT's."""
    names = _names_for(entry, is_text)
    entry.options["columns"] = entry.options.get("columns") or _DEFAULT_COLUMNS
    given, tags = entry.section("columns"), entry.section("tags")
    columns: dict[str, object] = {ours: theirs for key, ours in names.items() if (theirs := given.text(key))}
    if "messages" in columns:
        roles = {theirs: ours for key, ours in _ROLE_TAGS.items() if (theirs := tags.text(key))}
        columns |= message_columns(tags.text("role_tag") or "from", tags.text("content_tag") or "value", roles)
    # One description serves every stage, so a column that this one does not read needs no note.
    for key in COLUMN_KEYS.translated.split():
        given.take(key)
    given.finish(COLUMN_KEYS)
    tags.finish(TAG_KEYS)
    return columns | {"others": "ignore"}


def _path(entry: RecipeSection, folder: str) -> tuple[str, str] | None:
    """The key that names the data, and our path to it."""
    if name := entry.text("hf_hub_url"):
        inside = entry.text("folder")
        for mirror in ("ms_hub_url", "om_hub_url"):
            entry.take(mirror)
        return "hf_hub_url", hub_path(name, f"{inside}/" if inside else "")
    if mirrors := sorted(entry.written & {"ms_hub_url", "om_hub_url"}):
        entry.refuse(mirrors[0], "shardplan reads datasets only from disk and the Hugging Face hub", "download it")
    elif name := entry.text("file_name"):
        return "file_name", posixpath.join(folder, name)
    elif entry.written.isdisjoint(("script_url", "cloud_file_name")):
        entry.require("file_name")
    return None


def _dataset(entry: RecipeSection, folder: str, is_text: bool) -> list[Dataset]:
    located, columns = _path(entry, folder), _columns(entry, is_text)
    subset, split, sampled = entry.text("subset"), entry.text("split"), entry.count("num_samples")
    if sampled:
        entry.differs("num_samples", "the first rows are taken, and not a random sample", "shuffle the file")
    entry.finish(DATASET_KEYS)
    if located is None:
        return []
    dataset = (
        Dataset(entry, *located).with_option("subset", "subset", subset).with_option("columns", "columns", columns)
    )
    return with_split([dataset.with_option("limit", "num_samples", sampled)], "split", split)


def _limited(recipe: RecipeSection, dataset: Dataset, most_rows: int | None) -> Dataset:
    sampled = dataset.value("limit")
    if most_rows and not (isinstance(sampled, int) and sampled < most_rows):
        return dataset.with_option("limit", "max_samples", most_rows, recipe)
    return dataset


def _entries(recipe: RecipeSection, key: str, folder: str) -> list[RecipeSection]:
    """The description of each dataset that `key` lists. Their diagnostics point at that key."""
    names = recipe.names(key, ",")
    if not names or folder == "ONLINE":
        return [recipe.elsewhere(key, {"hf_hub_url": name}, f"{name}: ") for name in names]
    if folder.startswith("REMOTE:"):
        hint = "download its dataset_info.json and data into a folder, and name that"
        recipe.refuse("dataset_dir", "shardplan does not read dataset_info.json from the hub", hint)
        return []
    path = posixpath.join(folder, "dataset_info.json")
    if (described := section_in_file(recipe, key, path)) is None:
        return []
    entries = []
    for name in names:
        if isinstance(entry := described.options.get(name), dict):
            entries.append(recipe.elsewhere(key, entry, f"{path}: {name}."))
        else:
            hint = suggest(name, described.options, "add it there")
            recipe.report(codes.INVALID_VALUE, key, f"{path} does not describe the dataset {name[:80]}", hint)
    return entries


def _weighted(recipe: RecipeSection, datasets: Sequence[Dataset]) -> Sequence[Dataset]:
    if len(datasets) < 2 or not recipe.choice("mix_strategy", _MIXTURES, "concat", "strategies"):
        return datasets
    written = recipe.take("interleave_probs") or [1] * len(datasets)
    try:
        weights = [float(each) for each in (written if isinstance(written, list) else str(written).split(","))]
        weighted = [
            each.with_option("weight", "interleave_probs", weight, recipe)
            for each, weight in zip(datasets, weights, strict=True)
        ]
    except (ValueError, TypeError):
        recipe.invalid("interleave_probs", "should have a number for each dataset")
        return datasets
    how = "an epoch has as many examples as all the datasets together"
    recipe.differs("mix_strategy", how, "max_steps gives the run the same length")
    return [each for each in weighted if each.value("weight")]


def _translate_chat(recipe: RecipeSection) -> None:
    if name := recipe.text("template"):
        put_template(recipe, "template", name, named_template(recipe, "template", name, LLAMAFACTORY_TEMPLATES))
    if recipe.options.get("default_system") == "":
        recipe.draft.settings.pop("data.system_prompt", None)
    recipe.put("data.system_prompt", "default_system", recipe.text("default_system"), is_copy=True)
    # Null keeps a row's reasoning, and closes the thought of a row with none. So does false here.
    is_null = recipe.options.get("enable_thinking", True) is None
    if is_null or not recipe.flag("enable_thinking", True):
        recipe.put("tokenizer.template_options.enable_thinking", "enable_thinking", False, "enable_thinking")
        if not is_null:
            how = "reasoning that a row has is still trained"
            recipe.differs("enable_thinking", how, "if the data has any, remove it there")
    recipe.put(
        "tokenizer.template_options.preserve_thinking", "preserve_thinking", recipe.flag("preserve_thinking") or None
    )
    if recipe.draft.objective == "sft":
        for key, train_on in (("train_on_prompt", "all"), ("mask_history", "last_answer")):
            recipe.put("data.train_on", key, train_on if recipe.flag(key) else None)


def translate_data(recipe: RecipeSection, is_text: bool) -> bool:
    """`is_text`: the stage is pre-training. Returns whether examples are packed."""
    recipe.require("dataset")
    folder, most_rows = recipe.text("dataset_dir") or "data", recipe.count("max_samples")
    training, testing = (
        [
            _limited(recipe, dataset, most_rows)
            for entry in _entries(recipe, key, folder)
            for dataset in _dataset(entry, folder, is_text)
        ]
        for key in ("dataset", "eval_dataset")
    )
    put_training_data(_weighted(recipe, training))
    put_evaluation_data(recipe, "eval_dataset", testing, training)
    if not testing:
        put_held_out(recipe, "val_size")
    if recipe.flag("streaming"):
        warn_of_streaming(recipe, "streaming")
    if os.path.exists(str(recipe.options.get("tokenized_path") or "")):  # noqa: PTH110 (never raises)
        how = "dataset is tokenised afresh, where LLaMA-Factory would train on what that folder holds"
        recipe.differs("tokenized_path", how, "make sure that they are the same data")
    if not is_text:
        _translate_chat(recipe)

    is_neat = recipe.flag("neat_packing")
    packs = (recipe.flag("packing", is_text) or is_neat) and recipe.draft.objective == "sft"
    if packs and (is_text or not is_neat):
        recipe.differs("packing", "a packed example never attends to the others", "nothing needs to change")
    recipe.copy("data.max_length", "cutoff_len", 2048)
    recipe.put(
        "data.overflow", "cutoff_len", "split" if is_text and packs else "truncate", "what happens past cutoff_len"
    )
    recipe.put("data.shuffle", "disable_shuffling", False if recipe.flag("disable_shuffling") else None)
    return packs
