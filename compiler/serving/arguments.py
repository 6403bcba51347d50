"""An engine's command-line arguments. An edit returns a copy in which all other words keep their places."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self


@dataclass(frozen=True)
class Flag:
    spellings: tuple[str, ...]
    """The first spelling is used when the flag is added."""
    takes_value: bool
    takes_many: bool = False
    """Whether every word up to the next flag is a value."""

    def matches(self, word: str) -> bool:
        """Also matches `--flag=value` and `--flag.key`, and treats `_` as `-`."""
        name = word.partition("=")[0].replace("_", "-")
        return any(f"{name}.".startswith(f"{spelling.replace('_', '-')}.") for spelling in self.spellings)


def option(*spellings: str) -> Flag:
    return Flag(spellings, takes_value=True)


def listing(*spellings: str) -> Flag:
    return Flag(spellings, takes_value=True, takes_many=True)


def switch(*spellings: str) -> Flag:
    return Flag(spellings, takes_value=False)


@dataclass(frozen=True)
class Arguments:
    slots: tuple[str | None, ...] = ()
    """The original words, None where one was removed, and then the added words."""

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(word for word in self.slots if word is not None)

    def _uses(self, flag: Flag) -> Iterator[tuple[int, ...]]:
        """For each use of the flag: its index, and its value's index if the value is a separate word."""
        for index, word in enumerate(self.slots):
            if word is not None and flag.matches(word):
                following = self.slots[index + 1] if index + 1 < len(self.slots) else None
                has_value = following is not None and not following.startswith("--")
                if flag.takes_many and "=" not in word:
                    values = takewhile(_is_value, self.slots[index + 1 :])
                    yield tuple(range(index, index + 1 + len(list(values))))
                elif flag.takes_value and "=" not in word and has_value:
                    yield index, index + 1
                else:
                    yield (index,)

    def with_slots(self, changes: dict[int, str | None]) -> Self:
        return replace(self, slots=tuple(changes.get(index, word) for index, word in enumerate(self.slots)))

    def has(self, flag: Flag) -> bool:
        return any(self._uses(flag))

    def _value_at(self, use: tuple[int, ...]) -> str:
        last = str(self.slots[use[-1]])
        return last if len(use) == 2 else last.partition("=")[2]

    def values(self, flag: Flag) -> list[str]:
        return [self._value_at(use) for use in self._uses(flag)]

    def items(self, flag: Flag) -> list[str]:
        """The values in the last use of a flag that takes many."""
        first, *separate = next(reversed(list(self._uses(flag))), (None,))
        if first is None:
            return []
        return [str(self.slots[index]) for index in separate] or str(self.slots[first]).split("=", 1)[1:]

    def value(self, flag: Flag) -> str | None:
        """The value of the last use, as in argparse."""
        return next(reversed(self.values(flag)), None)

    def number(self, flag: Flag, default: int) -> int | None:
        """`default` if the flag is absent. None if its value is not a plain number, as with a shell variable."""
        value = self.value(flag)
        return default if value is None else _as_number(value)

    def without(self, *flags: Flag) -> Self:
        return self.with_slots({index: None for flag in flags for use in self._uses(flag) for index in use})

    def without_values(self, flag: Flag, is_unwanted: Callable[[str], bool]) -> Self:
        """Removes only those uses of a repeated flag whose value is unwanted."""
        unwanted = (use for use in self._uses(flag) if is_unwanted(self._value_at(use)))
        return self.with_slots({index: None for use in unwanted for index in use})

    def adding(self, flag: Flag, *value: object) -> Self:
        return replace(self, slots=(*self.slots, flag.spellings[0], *map(str, value)))

    def setting(self, flag: Flag, value: object) -> Self:
        """Changes the first use where it stands and removes the others, or adds the flag."""
        rest = self.without(flag)
        for first, *separate in self._uses(flag):
            name, equals, _ = str(self.slots[first]).partition("=")
            if separate:
                return rest.with_slots({first: name, separate[0]: str(value)})
            if equals:
                return rest.with_slots({first: f"{name}={value}"})
        return rest.adding(flag, value)

    def enabling(self, flag: Flag) -> Self:
        return self if self.has(flag) else self.adding(flag)

    def at_least(self, flag: Flag, least: int) -> Self:
        """Adds the flag or raises its value. A value that is not a plain number stays."""
        value = self.number(flag, 0)
        return self if value is None or value >= least else self.setting(flag, least)

    def updating(self, flag: Flag, value: object) -> Self:
        """Changes the flag's value if the flag is present, and never adds it."""
        return self.setting(flag, value) if self.has(flag) else self


def as_amount(text: str, units: Mapping[str, int]) -> int | None:
    """A number that may end in one of the engine's units, as in 32k."""
    written = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?)([a-zA-Z]*)", text)
    if written is None:
        return None
    number, unit = written.groups()
    if unit and unit not in units:
        return None
    return round(float(number) * units.get(unit, 1))


def as_json_object(text: str) -> dict[str, object] | None:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _is_value(word: str | None) -> bool:
    return word is not None and not word.startswith("-")


def _as_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None
