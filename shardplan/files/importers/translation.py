"""Helpers that translate another tool's adapter settings, and remember each one's original key for diagnostics."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic


@dataclass
class Entry:
    """One adapter, under our keys."""

    scheme: str
    options: dict[str, object] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)


@dataclass
class PeerSection:
    """A section of the other tool's config. Options are removed as they are read, so the rest can be reported."""

    path: str
    options: dict[str, object]
    diagnostics: list[Diagnostic]

    def place(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def take(self, key: str) -> object:
        return self.options.pop(key, None)

    def give(self, entry: Entry, ours: str, theirs: str, value: object) -> None:
        entry.options[ours] = value
        entry.places[ours] = self.place(theirs)

    def rename(self, entry: Entry, names: Mapping[str, str]) -> None:
        """From their keys to ours. Null means the default."""
        for theirs, ours in names.items():
            if (value := self.take(theirs)) is not None:
                self.give(entry, ours, theirs, value)

    def refuse(self, key: str, why: str, hint: str = "remove it") -> None:
        self.diagnostics.append(codes.ADAPTER_OPTION.at(self.place(key), f"{key} cannot be honoured: {why}", hint))

    def note_if_set(self, key: str, why: str) -> None:
        if self.take(key):
            message = f"{self.place(key)} has no effect: {why}"
            self.diagnostics.append(codes.OPTION_WITHOUT_EFFECT.at("adapter.file", message, "it may be removed"))

    def refuse_the_rest(self) -> None:
        """Reports each option that was not read, unless it is switched off."""
        for key, value in self.options.items():
            is_set = any(value.values()) if isinstance(value, Mapping) else bool(value)
            if is_set:
                self.refuse(str(key), "shardplan has no such option")


def as_list(value: object) -> list[object]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
