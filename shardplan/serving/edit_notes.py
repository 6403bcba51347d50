"""Notes and warnings about edited engine arguments: what the edit removed, and what could still override it."""

import re
from collections.abc import Iterator
from itertools import pairwise

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.serving.engines import WRITERS
from shardplan.serving.writer import ArgumentWriter, Launch

_FLAG = re.compile(r"--?[a-z]")
# Engines have too many flags to list, so one that takes no value is recognised by its name.
_SWITCH = re.compile(r"--(enable|disable|no|is|use|skip|trust|enforce|allow|publish)[-_]")
_LIST_VARIABLE = re.compile(r"ARGS|FLAGS|OPTS|OPTIONS|EXTRA|[@*]", re.IGNORECASE)


def _may_expand_to_flags(word: str, previous: str) -> bool:
    if not word.startswith(("$", "`")):
        return False
    if not _FLAG.match(previous) or "=" in previous or _SWITCH.match(previous):
        return True  # the word before takes no value
    # A variable named like a list of arguments is a value only after a flag such as --extra-engine-args.
    return _LIST_VARIABLE.search(word) is not None and "extra" not in previous


def unread_variables(arguments: Arguments, path: str) -> Iterator[Diagnostic]:
    """Warns of each shell variable or command substitution that could expand to more flags."""
    for previous, word in pairwise(("", *arguments.words)):
        if _may_expand_to_flags(word, previous):
            message = f"the worker also takes arguments from {word}, which was not checked"
            yield codes.UNREAD_SETTINGS.at(path, message, "keep parallel flags out of it: they can undo the mapping")


def several_nodes(launch: Launch, hint: str) -> Iterator[Diagnostic]:
    if launch.nodes > 1:
        gpus = f"{launch.gpus_per_pod} GPUs" if launch.gpus_per_pod > 1 else "one GPU"
        message = f"{launch.mapping.label} takes {gpus} on each of {launch.nodes} nodes"
        yield codes.SEVERAL_NODES.at("", message, hint)


def _changed_limits(writer: ArgumentWriter, before: Arguments, after: Arguments) -> Iterator[str]:
    for flag in writer.limit_flags:
        old, new = before.value(flag), after.value(flag)
        if old is None or old == new:
            continue
        if new is None:
            yield f"removed {flag.spellings[0]} {old}"
        else:
            yield f"replaced {flag.spellings[0]} {old} with {new}"


def _flag_names(writer: ArgumentWriter, arguments: Arguments) -> list[str]:
    """The flags in use, apart from the limits, which get a note of their own."""
    return [word.partition("=")[0] for word in arguments.without(*writer.limit_flags).words if _FLAG.match(word)]


def edit_notes(engine: Engine, launch: Launch, before: Arguments, after: Arguments, path: str) -> Iterator[Diagnostic]:
    writer = WRITERS[engine.name]
    label = launch.mapping.label
    before, after = engine.as_flags(before), engine.as_flags(after)
    if file := after.value(writer.settings_file_flag):
        message = f"the engine also reads {file}, which was not checked"
        yield codes.UNREAD_SETTINGS.at(path, message, "remove any parallel settings from that file")
    kept = _flag_names(writer, after)
    if removed := [flag for flag in dict.fromkeys(_flag_names(writer, before)) if flag not in kept]:
        yield codes.FLAGS_REMOVED.at(path, f"removed {', '.join(removed)}", f"{label} replaces them")
    if changed := list(_changed_limits(writer, before, after)):
        hint = "a later edit does not bring earlier values back: to keep them, start from the original"
        yield codes.LIMITS_CHANGED.at(path, f"{launch.phase} as {label} {' and '.join(changed)}", hint)
