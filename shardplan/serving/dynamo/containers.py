"""Finds the engine's arguments in a container, where they are list items or part of a shell script."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.engines import ENGINES
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.serving.dynamo import shell

# A container's `command` and `args`.
Lists = dict[str, list[object]]
ENGINE_MODULES = {f"dynamo.{name}": engine for name, engine in ENGINES.items()}
_SHELL_OPERATOR = re.compile(r"[0-9]?[|&;<>][|&<>0-9]*")


@dataclass(frozen=True)
class EngineCall:
    engine: Engine
    arguments: Arguments
    lists_with: Callable[[Arguments], Lists]
    """Takes edited arguments, and returns the container's new `command` and `args`."""


def _engine_run_by(word: str) -> Engine | None:
    return ENGINE_MODULES.get(word.removeprefix("-m").removesuffix(".main"))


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
    """The arguments are the items of `command` and then `args`, from index `first` up to any shell operator."""
    items = [*lists["command"], *lists["args"]]
    command_length = len(lists["command"])
    end = next((at for at in range(first, len(items)) if _SHELL_OPERATOR.fullmatch(str(items[at]))), len(items))

    def lists_with(edited: Arguments) -> Lists:
        # An unchanged item keeps its YAML type, so that a number stays a number.
        kept = (old if str(old) == new else new for old, new in zip(items[first:end], edited.slots, strict=False))
        slots = [*items[:first], *kept, *edited.slots[end - first :], *items[end:]]
        is_all_in_command = first < command_length and not lists["args"]
        boundary = len(slots) if is_all_in_command else command_length
        parts = {"command": slots[:boundary], "args": slots[boundary:]}
        return {key: [item for item in part if item is not None] for key, part in parts.items()}

    return EngineCall(engine, Arguments(tuple(map(str, items[first:end]))), lists_with)


def _in_script(lists: Lists, key: str, index: int, engine: Engine, command: tuple[shell.Word, ...]) -> EngineCall:
    """The arguments are the words after the first of `command`, which is in the script `lists[key][index]`."""
    program, *words = command

    def lists_with(edited: Arguments) -> Lists:
        script = shell.rewritten(str(lists[key][index]), program, words, edited.slots)
        return lists | {key: [*lists[key][:index], script, *lists[key][index + 1 :]]}

    return EngineCall(engine, Arguments(tuple(word.text for word in words)), lists_with)


def _calls_in_scripts(lists: Lists) -> Iterator[EngineCall]:
    for key, scripts in lists.items():
        for index, script in enumerate(map(str, scripts)):
            if "dynamo." not in script:
                continue
            for command in shell.commands_in(script):
                for at, word in enumerate(command):
                    is_module = word.text.startswith("-m") or command[at - 1].text == "-m"
                    if is_module and (engine := _engine_run_by(word.text)):
                        yield _in_script(lists, key, index, engine, command[at:])


def engine_call(container: Mapping[str, object], declared: Engine | None) -> EngineCall | None:
    """Where the container starts an engine. If it names none, the image's entry point is taken to start `declared`."""
    lists = _lists_of(container)
    items = [str(item) for item in (*lists["command"], *lists["args"])]
    for index, item in enumerate(items):
        if engine := _engine_run_by(item):
            return _in_items(lists, engine, index + 1)
    calls = list(_calls_in_scripts(lists))
    if len(calls) > 1:
        message = f"the worker's script starts an engine in {len(calls)} places"
        raise ShardplanError(codes.CANNOT_EDIT.at("", message, "start it once, or edit the script by hand"))
    if calls:
        return calls[0]
    is_script = any(re.fullmatch(r"-[a-z]*c", str(item)) for item in lists["command"]) or "-c" in items[:2]
    if declared is None or is_script:
        return None
    return _in_items(lists, declared, len(lists["command"]))
