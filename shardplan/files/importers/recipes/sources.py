"""A recipe's datasets as the spec's sources."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from shardplan.compiler.paths import seen_from
from shardplan.files.importers.recipes.paths import is_local
from shardplan.files.importers.recipes.section import RecipeSection
from shardplan.schemas.spec.data import HUB_PREFIX

_DATA_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet|arrow|txt)(\.\w+)?")
# `datasets` takes these in place of a dataset's name, with the files in `data_files`.
_LOADERS = ("json", "csv", "parquet", "arrow", "text")
_USUAL_ROLE_KEYS, _USUAL_CONTENT_KEYS = ("role", "from"), ("content", "value")
USUAL_ROLES = {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model"),
    "system": ("system",),
    "tool": ("tool", "observation"),
    "function_call": ("function_call",),
}


@dataclass(frozen=True)
class Dataset:
    section: RecipeSection
    key: str
    """The section's key that names the data."""
    path: str
    options: Mapping[str, tuple[RecipeSection, str, object]] = field(default_factory=dict)
    """For each of the spec's keys for a source, where the recipe sets it, and the value."""

    def with_option(self, ours: str, theirs: str, value: object, section: RecipeSection | None = None) -> "Dataset":
        """`theirs` is a key of `section`, by default the dataset's own. An empty value is not set."""
        option = (section or self.section, theirs, value)
        return replace(self, options={**self.options, ours: option}) if value else self

    def value(self, ours: str) -> object:
        return self.options[ours][2] if ours in self.options else None

    def put(self, prefix: str, keys: Sequence[str]) -> None:
        self.section.put(f"{prefix}.path", self.key, self.path, is_copy=True)
        for ours in filter(self.options.__contains__, keys):
            section, theirs, value = self.options[ours]
            section.put(f"{prefix}.{ours}", theirs, value, is_copy=ours != "columns")


def hub_path(name: str, inside: str = "", revision: str | None = None) -> str:
    return f"{HUB_PREFIX}datasets/{name}" + (f"/{inside}" if inside else "") + (f"@{revision}" if revision else "")


def datasets_at(
    section: RecipeSection, key: str, folder: str = "", revision: str | None = None, files_in_folder: bool = True
) -> list[Dataset]:
    """Reads `key` and `data_files` as `datasets.load_dataset` does. `folder` is its `data_dir`.

    Without `files_in_folder`, local `data_files` start at the working folder, and not at the one that `key` names.
    """
    section.require(key)
    name, files = section.text(key), section.names("data_files")
    if name is None:
        return []
    if "://" in name or any("://" in each for each in files):
        section.refuse(
            key, "shardplan reads only files on disk and datasets on the hub", "download the data, and name that"
        )
        return []
    inside = [f"{folder}/{each}" if folder else each for each in files] or [f"{folder}/" if folder else ""]
    if not (name in _LOADERS or is_local(name) or is_local(name.partition("/")[0]) or _DATA_FILE.fullmatch(name)):
        paths = [hub_path(name, each, revision) for each in inside]
    elif any(re.search(r"[*?[]", each) for each in files):
        section.refuse(
            "data_files", "shardplan does not expand patterns of local files", "name the files, or their folder"
        )
        return []
    else:
        start = "." if name in _LOADERS or (files and not files_in_folder) else name
        paths = [seen_from(start, each) for each in inside]
    return [Dataset(section, "data_files" if files else key, path) for path in paths]


def with_split(datasets: Sequence[Dataset], key: str, split: str | None) -> list[Dataset]:
    if len(datasets) > 1 and "[" in (split or ""):
        datasets[0].section.refuse(key, "shardplan takes a slice of one file, and not of several", "slice each file")
    return [each.with_option("split", key, None if split == "train" else split) for each in datasets]


def message_columns(role_key: object, content_key: object, roles: Mapping[str, str]) -> dict[str, object]:
    """The entries of `data.columns` for messages. `roles` is from the data's names to ours. The usual need none."""
    unusual = {theirs: ours for theirs, ours in roles.items() if theirs not in USUAL_ROLES.get(ours, ())}
    columns = {
        "role_key": role_key not in _USUAL_ROLE_KEYS and role_key,
        "content_key": content_key not in _USUAL_CONTENT_KEYS and content_key,
        "roles": unusual,
    }
    return {key: value for key, value in columns.items() if value}


def put_training_data(datasets: Sequence[Dataset]) -> None:
    for index, dataset in enumerate(datasets):
        prefix = f"data.sources.{index}" if len(datasets) > 1 else "data"
        dataset.put(prefix, ("subset", "split", "limit", "columns", *(("weight",) if len(datasets) > 1 else ())))


def put_evaluation_data(
    recipe: RecipeSection, key: str, datasets: Sequence[Dataset], training: Sequence[Dataset]
) -> None:
    if not datasets:
        return
    first, *others = datasets
    if others:
        recipe.differs(key, "only the first of its datasets is evaluated", "join them in one file")
    # An evaluation takes its subset from the training data of the same path.
    same = next((each for each in training if each.path == first.path), None)
    if first.value("subset") != (same and same.value("subset")):
        recipe.refuse(key, "shardplan evaluates only on the subset that it trains on", "save that subset as a file")
    if limit := first.value("limit"):
        split = str(first.value("split") or "train")
        first = first if "[" in split else first.with_option("split", first.key, f"{split}[:{limit}]")
    first.put("data.eval", ("split", "columns"))


def put_held_out(recipe: RecipeSection, key: str) -> None:
    """A share of the rows, or from 1 up their number."""
    if size := recipe.number(key):
        ours, value = ("fraction", size) if size < 1 else ("rows", int(size))
        recipe.put(f"data.eval.{ours}", key, value, is_copy=True)


def warn_of_streaming(recipe: RecipeSection, key: str) -> None:
    how = "the data is not streamed, but fetched and tokenised before the first step"
    recipe.differs(key, how, "if it is very large, name some of its files")
