"""Diagnostics as text for people, and as JSON for programs."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardplan.files.text import read_text
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError, has_errors

_LONGEST_QUOTE = 160
# A recipe may hold credentials, and what is printed ends up in CI's logs.
_SECRET = re.compile(r"(hub|hf|auth|access)_token|api_?key|secret|password|webhook", re.IGNORECASE)


def printable(text: str) -> str:
    """Blanks control characters, so that a name from a file cannot steer the terminal or start a line."""
    return "".join(character if character.isprintable() else " " for character in text)


@cache
def _lines_of(file: str) -> list[str]:
    with suppress(ShardplanError):
        return read_text(Path(file)).split("\n")
    return []


def _quote(found: Diagnostic) -> list[str]:
    if found.file is None or found.line is None or found.column is None:
        return []
    line = "".join(_lines_of(found.file)[found.line - 1 : found.line])
    if not line.strip(" {") or len(line) > _LONGEST_QUOTE or _SECRET.search(line):
        return []
    return [f"  {line}", f"  {' ' * (found.column - 1)}^"]


def as_text(found: Diagnostic) -> str:
    place = ":".join(str(part) for part in (found.file, found.line, found.column) if part is not None)
    prefix = f"{place}: " if place else ""
    headline = f"{prefix}{found.severity}[{found.code}]: {found.message}"
    return "\n".join(map(printable, (headline, *_quote(found), f"  hint: {found.hint}")))


def as_json(diagnostics: Iterable[Diagnostic], ok: bool = True, unchecked: Iterable[str] = ()) -> str:
    found = list(diagnostics)
    answer = {"ok": ok and not has_errors(found), "diagnostics": [each.model_dump() for each in found]}
    names = list(unchecked)
    return json.dumps(answer | ({"unchecked": names} if names else {}), indent=2)
