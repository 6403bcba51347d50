"""A recipe as a spec's document, whose diagnostics point at the recipe's lines and speak of its keys."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardplan.files.document import Document
from shardplan.files.importers.recipes import axolotl, llamafactory, trl
from shardplan.files.importers.recipes.draft import Draft, Setting
from shardplan.files.importers.recipes.llamafactory.keys import KEYS as LLAMAFACTORY_KEYS
from shardplan.files.importers.recipes.paths import rebased
from shardplan.files.importers.recipes.section import RecipeSection
from shardplan.files.overrides import key_of, with_overrides
from shardplan.files.paths import way_between
from shardplan.files.specs import parse_spec
from shardplan.files.validation import known_paths
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
from shardplan.schemas.names import enclosing
from shardplan.schemas.spec import Cluster, Spec

_DOTTED_KEY = re.compile(r"(?<![\w./-])[a-z_]+(?:\.\w+)+")
_INDEX = re.compile(r"\.\d+")
_SPEC_PATHS = re.compile(r"starts at the spec's folder.*")
# Setting one of these on the command line takes the others out of the translation.
_REPLACES = {
    "train.steps": ("train.epochs",),
    "train.epochs": ("train.steps",),
    "train.batch_size": ("train.batch_tokens",),
    "train.batch_tokens": ("train.batch_size",),
    "train.schedule.warmup_steps": ("train.schedule.warmup_ratio", "train.schedule.max_warmup_steps"),
    "train.schedule.warmup_ratio": ("train.schedule.warmup_steps", "train.schedule.max_warmup_steps"),
    "tokenizer.chat_template": ("tokenizer.own_template",),
}
_NEEDED = ("cluster.device", "cluster.devices_per_node")


@dataclass(frozen=True)
class RecipeDocument(Document):
    """Its content is the spec's, and its positions are the recipe's."""

    peer: str = ""
    settings: Mapping[str, Setting] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()

    def setting_at(self, path: str) -> tuple[str, Setting] | None:
        """The one that holds `path`, or else the first one inside it. None if the command line set it."""
        if enclosing(path, self.overridden):
            return None
        inside = (key for key in self.settings if key.startswith(f"{path}."))
        key = enclosing(path, self.settings) or next(inside, None)
        return (key, self.settings[key]) if key else None

    def _their_key(self, ours: re.Match[str]) -> str:
        found = self.setting_at(ours[0]) if ours[0] in self.settings else None
        return found[1].place if found and found[1].is_copy else ours[0]

    def _in_their_words(self, found: Diagnostic) -> Diagnostic:
        message, hint = (_DOTTED_KEY.sub(self._their_key, text) for text in (found.message, found.hint))
        for key, setting in self.settings.items():
            name = key.rpartition(".")[2]
            # A plain word, such as `rank`, is taken for a key only where the diagnostic is about it.
            if setting.is_copy and self.setting_at(key) and ("_" in name or key == found.path):
                ours = re.compile(rf"(?<![\w./-]){name}\b(?![./-]\w)" if "_" in name else rf"^{name}\b|\b{name}(?==)")
                message, hint = (ours.sub(setting.place, text) for text in (message, hint))
        hint = _SPEC_PATHS.sub("starts at the working folder", hint)
        if any(_INDEX.sub("", key) in known_paths(Spec) for key in _DOTTED_KEY.findall(hint)):
            hint += " (--set gives a recipe any key of a spec)"
        return found.reworded(message, hint)

    def locate(self, found: Diagnostic) -> Diagnostic:
        if found.file is not None:
            return found
        found = self._in_their_words(found)
        if enclosing(found.path, self.overridden) and not found.path.startswith("cluster"):
            return super().locate(found)
        # What has no key in the recipe, such as the layout, follows from the model.
        key, setting = self.setting_at(found.path) or ("", self.settings["model.source"])
        if key == found.path and key.startswith("train.batch_"):
            found = found.reworded(f"{found.message}, which is {setting.comment}")
        inside = found.path.removeprefix(key) if key and setting.is_copy and found.path.startswith(key) else ""
        place = setting.place + inside if setting.place + inside in self.values else setting.place
        return Document(self.file, self.content, self.keys, self.values).locate(found.with_path(place))


def _dialect(content: Mapping[object, object]) -> tuple[str, Callable[[RecipeSection], None]]:
    if "base_model" in content:
        return "axolotl", axolotl.translate
    if len(trl.KEYS.keys & content.keys()) > len(LLAMAFACTORY_KEYS.keys & content.keys()):
        return "TRL", trl.translate
    return "LLaMA-Factory", llamafactory.translate


def _is_for_recipe(override: str, peer: str) -> bool:
    """Keys of a spec apply to the translation, and others to the recipe. `adapter` and `objective` can be either."""
    key, is_scalar = key_of(override), not override.partition("=")[2].lstrip().startswith(("{", "["))
    if is_scalar and (peer, key) in (("axolotl", "adapter"), ("TRL", "objective"), ("TRL", "objective.name")):
        return True
    return key.split(".")[0] not in Spec.model_fields


def _with_recipe_overrides(recipe: Document, overrides: Sequence[str]) -> Document:
    """Null removes an outermost key, whether the recipe has it or not."""
    assert isinstance(recipe.content, Mapping)
    overrides = [re.sub(r"^\s*objective\.name", "objective", each) for each in overrides]
    absent = {key: None for key in map(key_of, overrides) if "." not in key and key not in recipe.content}
    return with_overrides(replace(recipe, content={**recipe.content, **absent}), overrides)


def _cluster(recipe: Document, overrides: Sequence[str]) -> Cluster:
    document = with_overrides(replace(recipe, content={"model": {"source": "?"}}), overrides)
    assert isinstance(document.content, Mapping)
    given = document.content.get("cluster")
    if not (isinstance(given, Mapping) and all(key.removeprefix("cluster.") in given for key in _NEEDED)):
        message = "a recipe does not say what it runs on, and its batch depends on that"
        hint = "add --gpus and --device, as in --gpus 8 --device h100-80gb"
        raise ShardplanError(codes.MISSING_KEY.at("cluster", message, hint).in_file(str(recipe.file)))
    parsed = parse_spec(document)
    if parsed.errors:
        raise ShardplanError(*map(document.locate, parsed.errors))
    return parsed.spec.cluster


def _notes(draft: Draft, recipe: Document) -> Iterator[Diagnostic]:
    """One for each reason, at the first of its keys."""
    for reason, keys in draft.left_out.items():
        names = {name: place for place, name in sorted(keys, key=lambda each: recipe.line_of(each[0]))}
        yield codes.RECIPE_LEFT_OUT.at(next(iter(names.values())), f"left out: {', '.join(names)}", reason)


def _in_order(recipe: Document, diagnostics: Sequence[Diagnostic]) -> tuple[Diagnostic, ...]:
    return tuple(sorted(map(recipe.locate, dict.fromkeys(diagnostics)), key=lambda each: each.line or 0))


def translated(written: Document, overrides: Sequence[str], spec_folder: Path) -> RecipeDocument:
    """The spec's paths start at `spec_folder`. Raises if the recipe's maths cannot be kept."""
    assert isinstance(written.content, Mapping)
    peer, translate = _dialect(written.content)
    for_spec = [each for each in overrides if not _is_for_recipe(each, peer)]
    recipe = _with_recipe_overrides(written, [each for each in overrides if each not in for_spec])
    assert isinstance(recipe.content, Mapping)
    cluster = _cluster(written, [each for each in for_spec if key_of(each).split(".")[0] == "cluster"])
    draft = Draft(peer, cluster, tuple(map(key_of, for_spec)))
    translate(RecipeSection("", dict(recipe.content), draft.diagnostics, draft))
    if draft.errors:
        raise ShardplanError(*_in_order(recipe, draft.errors))

    for replaced in (key for each in draft.overridden for key in _REPLACES.get(each, ())):
        draft.settings.pop(replaced, None)
    spec = with_overrides(replace(written, content=draft.content), for_spec)
    return RecipeDocument(
        written.file,
        rebased(spec.content, way_between(spec_folder, Path())),
        written.keys,
        written.values,
        spec.overridden,
        _in_order(recipe, [*written.remarks, *draft.diagnostics, *_notes(draft, recipe)]),
        peer,
        draft.settings,
        tuple(dict.fromkeys(name for keys in draft.left_out.values() for _, name in keys)),
    )
