"""The engine's arguments inside a container: a word per list item, or one line for a shell."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.engines import ENGINES
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.serving.dynamo import shell

Lists = dict[str, list[object]]
_SHELL_OPERATOR = re.compile(r"[0-9]?[|&;<>][|&<>0-9]*")


@dataclass(frozen=True)
class EngineCall:
    engine: Engine
    arguments: Arguments
    lists_with: Callable[[Arguments], Lists]
    """The container's `command` and `args` once the arguments are edited."""


def _engine_run_by(word: str) -> Engine | None:
    module = word.removeprefix("-m").removesuffix(".main")
    return next((engine for engine in ENGINES.values() if engine.module == module), None)


def _lists_of(container: Mapping[str, object]) -> Lists:
    lists: Lists = {}
    for key in ("command", "args"):
        items = container.get(key) or []
        if not isinstance(items, list) or any(item is None or isinstance(item, list | dict) for item in items):
            message = f"the worker's {key} is not a list of words"
            raise ShardplanError(codes.CANNOT_EDIT.at("", message, "write one item a line, and quote any JSON"))
        lists[key] = items
    return lists


def _in_items(lists: Lists, engine: Engine, first: int) -> EngineCall:
    """The arguments are the items of `command` and then `args`, from index `first`."""
    items, split = [*lists["command"], *lists["args"]], len(lists["command"])
    end = next((at for at in range(first, len(items)) if _SHELL_OPERATOR.fullmatch(str(items[at]))), len(items))

    def lists_with(edited: Arguments) -> Lists:
        kept = (old if str(old) == new else new for old, new in zip(items[first:end], edited.slots, strict=False))
        slots = [*items[:first], *kept, *edited.slots[end - first :], *items[end:]]
        boundary = split if lists["args"] or first >= split else len(slots)
        parts = {"command": slots[:boundary], "args": slots[boundary:]}
        return {key: [item for item in part if item is not None] for key, part in parts.items()}

    return EngineCall(engine, Arguments(tuple(map(str, items[first:end]))), lists_with)


def _in_script(lists: Lists, key: str, index: int, engine: Engine, command: tuple[shell.Word, ...]) -> EngineCall:
    program, *words = command

    def lists_with(edited: Arguments) -> Lists:
        script = shell.rewritten(str(lists[key][index]), program, words, edited.slots)
        return lists | {key: [*lists[key][:index], script, *lists[key][index + 1 :]]}

    return EngineCall(engine, Arguments(tuple(word.text for word in words)), lists_with)


def engine_call(container: Mapping[str, object], declared: Engine | None) -> EngineCall | None:
    """`declared` stands in where the image's own entry point starts the engine."""
    lists = _lists_of(container)
    items = [str(item) for item in (*lists["command"], *lists["args"])]
    for index, item in enumerate(items):
        if engine := _engine_run_by(item):
            return _in_items(lists, engine, index + 1)
    calls = [
        _in_script(lists, key, index, engine, command[at:])
        for key, scripts in lists.items()
        for index, script in enumerate(scripts)
        if "dynamo." in str(script)
        for command in shell.commands_in(str(script))
        for at, word in enumerate(command)
        if (engine := _engine_run_by(word.text)) and "-m" in (word.text[:2], command[at - 1].text)
    ]
    if len(calls) > 1:
        message = f"the worker's script starts an engine in {len(calls)} places"
        raise ShardplanError(codes.CANNOT_EDIT.at("", message, "start it once, or edit the script by hand"))
    if calls:
        return calls[0]
    is_script = any(re.fullmatch(r"-[a-z]*c", str(item)) for item in lists["command"]) or "-c" in items[:2]
    return _in_items(lists, declared, len(lists["command"])) if declared and not is_script else None
