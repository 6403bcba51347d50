"""Reads a section of a recipe, and gives each of its keys a fate: translated, left out with a note, or an error."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from shardplan.compiler.wording import either, suggest
from shardplan.files.importers.recipes.draft import Draft, Setting
from shardplan.files.importers.translation import PeerSection, as_list
from shardplan.schemas import codes
from shardplan.schemas.base import Count, NonNegative, Text
from shardplan.schemas.diagnostic import Code

T = TypeVar("T")
_FEW_OPTIONS = 8

SPEED = "the compiler chooses the layout, the kernels and what is recomputed"
LOADING = "shardplan loads the model and tokenises the data in its own way"
LOGGING = "a run logs every step to its output folder, and train.tensorboard, wandb and mlflow add trackers"
SAVING = "a run saves whole checkpoints, resumes from them, and never overwrites or uploads its results"
UNUSED = "they have no effect on this training job"


@dataclass(frozen=True)
class KeyTable:
    """All the keys of a section. In each text, they are separated by spaces."""

    translated: str = ""
    """Those that code reads. One that it did not read had no bearing on the job."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """By the reason."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """By what shardplan lacks. They pass while they are switched off."""
    fixed: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Keys of which only these values can be kept."""

    @property
    def keys(self) -> set[str]:
        texts = (self.translated, *self.left_out.values(), *self.refused.values(), *self.fixed)
        return {key for text in texts for key in text.split()}


def _listed_under(key: str, groups: Iterable[Mapping[str, str]]) -> str | None:
    return next((name for group in groups for name, keys in group.items() if key in keys.split()), None)


@cache
def _validator(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _is_on(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_is_on, value.values()))
    # The peers read YAML 1.1, in which these words are false.
    return bool(value) and str(value).lower() not in ("no", "off", "false")


@dataclass
class RecipeSection(PeerSection):
    """Null means that a key is not set. A value of the wrong type is reported, and then counts as not set."""

    draft: Draft
    label: str = ""
    """How messages name a section of another file."""
    written: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        self.options = {str(key): value for key, value in self.options.items()}
        self.written = frozenset(key for key, value in self.options.items() if value is not None)

    def named(self, key: str) -> str:
        return f"{self.label}{key}" if self.label else self.place(key)

    def report(self, code: Code, key: str, message: str, hint: str) -> None:
        self.diagnostics.append(code.at(self.place(key), message, hint))

    def refuse(self, key: str, why: str, hint: str = "remove it, to train without that") -> None:
        self.report(codes.RECIPE_UNSUPPORTED, key, f"{self.named(key)} cannot be kept: {why}", hint)

    def differs(self, key: str, how: str, hint: str) -> None:
        self.report(codes.RECIPE_DIFFERS, key, f"{self.named(key)} is kept in part: {how}", hint)

    def invalid(self, key: str, problem: str, hint: str = "fix the value") -> None:
        self.report(codes.INVALID_VALUE, key, f"{self.named(key)} {problem}", hint)

    def require(self, key: str) -> None:
        if key not in self.written or self.options.get(key) in ("", [], {}):
            self.report(codes.MISSING_KEY, key, f"{self.named(key)} is missing", "add it to the recipe")

    def note(self, key: str, reason: str) -> None:
        self.draft.left_out.setdefault(reason, []).append((self.place(key), self.named(key)))

    def leave_out(self, key: str, reason: str) -> None:
        self.take(key)
        if key in self.written:
            self.note(key, reason)

    def either_key(self, *keys: str) -> str:
        """Of several names for one setting, the first that is written, or else the first."""
        return next((key for key in keys if key in self.written), keys[0])

    def _checked(self, key: str, value: object, kind: Any, expected: str) -> Any:
        try:
            return None if value is None else _validator(kind).validate_python(value)
        except ValidationError:
            self.invalid(key, f"should be {expected}, not {repr(value)[:60]}")
            return None

    def flag(self, key: str, default: bool = False) -> bool:
        found: bool | None = self._checked(key, self.take(key), bool, "true or false")
        return default if found is None else found

    def count(self, key: str) -> int | None:
        found: int | None = self._checked(key, self.take(key), Count, "a whole number above 0")
        return found

    def count_if_on(self, key: str) -> int | None:
        """Zero, a negative number and false switch it off."""
        value = self.take(key)
        is_off = isinstance(value, int | float) and value <= 0
        found: int | None = None if is_off else self._checked(key, value, Count, "a whole number")
        return found

    def integer(self, key: str) -> int | None:
        found: int | None = self._checked(key, self.take(key), int, "a whole number")
        return found

    def number(self, key: str) -> float | None:
        found: float | None = self._checked(key, self.take(key), NonNegative, "a number of 0 or more")
        if found is not None and not found < 2**63:
            self.invalid(key, f"is too large: {found}")
            return None
        return found

    def text(self, key: str) -> str | None:
        found: str | None = self._checked(key, None if (value := self.take(key)) == "" else value, Text, "text")
        return found

    def names(self, key: str, separator: str | None = None) -> list[str]:
        """A list, or a single text that `separator` splits."""
        value = self.take(key)
        if isinstance(value, str) and separator:
            value = [name.strip() for name in value.split(separator) if name.strip()]
        return self._checked(key, as_list(value), list[Text], "a name or a list of names") or []

    def choice(self, key: str, options: Mapping[str, T], default: str, kind: str) -> T:
        """What `options` has for the key's value. `kind` is their plural."""
        name = str(self.take(key) or default)
        if name not in options:
            hint = f"use {either(filter(None, options))}"
            hint = suggest(name, options, hint) if len(options) > _FEW_OPTIONS else hint
            self.refuse(key, f"{name[:80]} is not among the {kind} that shardplan has", hint)
        return options.get(name, options[default])

    def _inner(self, key: str, value: object) -> "RecipeSection":
        options = self._checked(key, value, dict, "a mapping") or {}
        label = self.label and f"{self.named(key)}."
        return RecipeSection(self.place(key), options, self.diagnostics, self.draft, label)

    def elsewhere(self, key: str, options: dict[str, object], label: str) -> "RecipeSection":
        """A section of another file, which `key` leads to."""
        return RecipeSection(self.place(key), options, self.diagnostics, self.draft, label)

    def section(self, key: str) -> "RecipeSection":
        return self._inner(key, self.take(key) or None)

    def sections(self, key: str) -> list["RecipeSection"]:
        return [self._inner(f"{key}.{index}", each) for index, each in enumerate(as_list(self.take(key)))]

    def put(self, ours: str, theirs: str, value: object, comment: str = "", is_copy: bool = False) -> None:
        """Sets the spec's key `ours`, unless the value is None."""
        if value is not None:
            default = f"{self.draft.peer}'s default for {theirs}"
            comment = comment or (self.named(theirs) if theirs in self.written else default)
            self.draft.settings[ours] = Setting(value, self.place(theirs), comment, is_copy)

    def copy(self, ours: str, theirs: str, default: object = None) -> None:
        """For a key that means just the same. The spec's own rules judge its value."""
        value = self.take(theirs)
        self.put(ours, theirs, default if value is None else value, is_copy=True)

    def finish(self, *tables: KeyTable) -> None:
        """Gives every key that was not read its fate."""
        known = {key for table in tables for key in table.keys}
        for key, value in list(self.options.items()):
            fixed = next((table.fixed[key] for table in tables if key in table.fixed), None)
            if key not in known and (value is None or (key.startswith("x-") and isinstance(value, Mapping | list))):
                self.note(key, UNUSED)  # it has no value, or only holds YAML's anchors
            elif key not in known:
                usable = known.difference(*(keys.split() for table in tables for keys in table.refused.values()))
                message = f"{self.named(key)} is not a key of {self.draft.peer} that shardplan knows"
                self.report(codes.UNKNOWN_KEY, key, message, suggest(key, usable, "remove it"))
            elif missing := _listed_under(key, (table.refused for table in tables)):
                if _is_on(value):
                    self.refuse(key, f"shardplan has no {missing}")
            elif fixed is None:
                self.leave_out(key, _listed_under(key, (table.left_out for table in tables)) or UNUSED)
            elif value is not None and value not in fixed:
                self.refuse(key, f"shardplan has only {str(fixed[0]).lower()}, and not {str(value)[:60]}", "remove it")
