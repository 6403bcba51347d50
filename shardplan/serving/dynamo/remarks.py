"""What to tell about an edit of an engine's arguments: what it took away, and what may still undo it."""

import re
from collections.abc import Iterator
from itertools import pairwise

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine, Launch
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic

_FLAG = re.compile(r"--?[a-z]")
# Engines have too many flags to list, so one that takes no value is told by its name.
_SWITCH = re.compile(r"--(enable|disable|no|is|use|skip|trust|enforce|allow|publish)[-_]")
_NAMES_ARGUMENTS = re.compile(r"ARGS|FLAGS|OPTS|OPTIONS|EXTRA|[@*]", re.IGNORECASE)


def unread_variables(arguments: Arguments, path: str) -> Iterator[Diagnostic]:
    """Expansions that stand where a flag could, and not as a flag's value."""
    for previous, word in pairwise(("", *arguments.words)):
        if not word.startswith(("$", "`")):
            continue
        may_be_value = _FLAG.match(previous) and "=" not in previous and not _SWITCH.match(previous)
        if not may_be_value or (_NAMES_ARGUMENTS.search(word) and "extra" not in previous):
            message = f"the worker also takes arguments from {word}, which was not checked"
            yield codes.UNREAD_SETTINGS.at(path, message, "keep parallel flags out of it: they can undo the mapping")


def _changed_limits(engine: Engine, before: Arguments, after: Arguments) -> Iterator[str]:
    for flag in engine.limit_flags:
        old, new = before.value(flag), after.value(flag)
        if old not in (None, new):
            yield (
                f"removed {flag.spellings[0]} {old}"
                if new is None
                else f"replaced {flag.spellings[0]} {old} with {new}"
            )


def _flag_names(engine: Engine, arguments: Arguments) -> list[str]:
    return [word.partition("=")[0] for word in arguments.without(*engine.limit_flags).words if _FLAG.match(word)]


def edit_remarks(
    engine: Engine, launch: Launch, before: Arguments, after: Arguments, path: str
) -> Iterator[Diagnostic]:
    before, after, label = engine.as_flags(before), engine.as_flags(after), launch.mapping.label
    if file := after.value(engine.settings_file_flag):
        message = f"the engine also reads {file}, which was not checked"
        yield codes.UNREAD_SETTINGS.at(path, message, "remove any parallel settings from that file")
    kept = _flag_names(engine, after)
    if removed := [flag for flag in dict.fromkeys(_flag_names(engine, before)) if flag not in kept]:
        yield codes.FLAGS_REMOVED.at(path, f"removed {', '.join(removed)}", f"{label} replaces them")
    if changed := list(_changed_limits(engine, before, after)):
        hint = "a later edit does not bring earlier values back: to keep them, start from the original"
        yield codes.LIMITS_CHANGED.at(path, f"{launch.phase} as {label} {' and '.join(changed)}", hint)
