"""The spec that a recipe becomes, with the recipe's key behind each value."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.spec import Cluster


class Setting(NamedTuple):
    value: object
    place: str
    """The dotted key in the recipe, which may be unwritten."""
    comment: str
    is_copy: bool = False
    """The recipe's key means just the same, so a message can name it in place of ours."""


@dataclass
class Draft:
    peer: str
    cluster: Cluster
    overridden: tuple[str, ...]
    """The spec's keys that the command line sets afterwards."""
    settings: dict[str, Setting] = field(default_factory=dict)
    """By their dotted keys in the spec. Relative paths start at the working folder, as in the recipe."""
    diagnostics: list[Diagnostic] = field(default_factory=list)
    """Their paths are the recipe's keys."""
    left_out: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    """The place and the name of each key, by the reason."""

    def get(self, key: str) -> object:
        return self.settings[key].value if key in self.settings else None

    def has(self, section: str) -> bool:
        return any(f"{key}.".startswith(f"{section}.") for key in self.settings)

    @property
    def objective(self) -> str:
        return str(self.get("objective.name") or "sft")

    @property
    def errors(self) -> list[Diagnostic]:
        return [each for each in self.diagnostics if each.severity == "error"]

    @property
    def content(self) -> dict[str, Any]:
        nested: dict[str, Any] = {}
        for key, setting in self.settings.items():
            *sections, name = key.split(".")
            section = nested
            for each in sections:
                section = section.setdefault(each, {})
            section[name] = setting.value
        return {key: _with_lists(section) for key, section in nested.items()}


def _with_lists(section: object) -> object:
    """A section whose keys are 0, 1, ... is a list."""
    if not isinstance(section, dict):
        return section
    entries = {key: _with_lists(value) for key, value in section.items()}
    return list(entries.values()) if entries and list(entries) == list(map(str, range(len(entries)))) else entries
