"""Reads typed values from a config.json, and records the keys that are missing or unreadable."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Larger than in any real model, and low enough that no product of sizes overflows a float.
MAX_SIZE = 2**31


def as_mapping(value: object) -> Mapping[str, object]:
    return value if isinstance(value, Mapping) else {}


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def as_size(value: object) -> int | None:
    """A positive whole number. A list with one for each layer counts if they are all the same."""
    if isinstance(value, list) and value and all(item == value[0] for item in value):
        value = value[0]
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= MAX_SIZE and value % 1 == 0:
        return int(value)
    return None


@dataclass(frozen=True)
class ConfigReader:
    values: Mapping[str, object]
    unknown: list[str] = field(default_factory=list)

    def get(self, *keys: str) -> object:
        """The value of the first of `keys` that is set."""
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)

    def size(self, *keys: str) -> int | None:
        """An optional size. If its key is present but unreadable, the key is added to `unknown`."""
        key = next((key for key in keys if self.values.get(key) not in (None, 0, [])), None)
        if key is None:
            return None
        if (found := as_size(self.values[key])) is None:
            self.unknown.append(key)
        return found

    def required_size(self, *keys: str) -> int | None:
        """Like `size`, but a missing key is added to `unknown` too."""
        if (found := self.size(*keys)) is None and not set(keys) & set(self.unknown):
            self.unknown.append(keys[0])
        return found
