"""A YAML or JSON document that remembers where each value was written."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from shardplan.files.text import error_in
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics
from shardplan.schemas.names import enclosing, lineage

MAX_CHARACTERS = 2**20
MAX_VALUES = 10_000
MAX_DEPTH = 32

Position = tuple[int, int]
KeysTest = Callable[[Collection[object]], bool]


@dataclass(frozen=True)
class Document:
    file: Path
    content: object
    keys: Mapping[str, Position]
    values: Mapping[str, Position]
    overridden: tuple[str, ...] = ()
    """The keys that the command line set."""
    remarks: Diagnostics = ()
    """Warnings and notes about how it was read."""

    def line_of(self, path: str) -> int:
        return self.keys.get(enclosing(path, self.keys) or "", (1, 1))[0]

    def locate(self, found: Diagnostic) -> Diagnostic:
        """Points at the value, or at the nearest section above it if it was never written."""
        if found.file is not None:
            return found
        for key in reversed(self.overridden):
            if key in lineage(found.path) or (found.path not in self.values and found.path in lineage(key)):
                return found.reworded(f"{found.message} (from --set {key})").in_file(str(self.file))
        written = enclosing(found.path, self.values) or ""
        at_key = found.code in (codes.UNKNOWN_KEY.slug, codes.RULE_UNMATCHED.slug) or written != found.path
        line, column = (self.keys if at_key else self.values).get(written, (1, 1))
        return found.in_file(str(self.file), line, column)


class _PastLimit(Exception):
    pass


class _LimitedComposer(Composer):
    """Stops as soon as there are too many nodes. Composing the rest of the text could take seconds."""

    _nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        if self._nodes > 2 * MAX_VALUES:  # keys are nodes too
            raise _PastLimit
        return super().compose_node(parent, index)


def _walk(path: str, key: Node, value: Node, depth: int) -> Iterator[tuple[str, Node, Node]]:
    if depth > MAX_DEPTH:
        raise _PastLimit
    yield path, key, value
    prefix = f"{path}." if path else ""
    if isinstance(value, MappingNode):
        seen = set()  # ruamel.yaml misses a repeat in a mapping that has a merge
        for inner_key, inner in value.value:
            if not isinstance(inner_key, ScalarNode):
                raise MarkedYAMLError(problem="a key must be a plain name", problem_mark=inner_key.start_mark)
            if inner_key.value in seen:
                raise MarkedYAMLError(problem=f'duplicate key "{inner_key.value}"', problem_mark=inner_key.start_mark)
            seen.add(inner_key.value)
            yield from _walk(f"{prefix}{inner_key.value}", inner_key, inner, depth + 1)
    elif isinstance(value, SequenceNode):
        for index, inner in enumerate(value.value):
            yield from _walk(f"{prefix}{index}", inner, inner, depth + 1)


def _position(node: Node) -> Position:
    return node.start_mark.line + 1, node.start_mark.column + 1


def _without_repeats(root: MappingNode) -> Diagnostics:
    """Keeps the last of each outermost key, and warns of the others."""
    counts = Counter(str(key.value) for key, _ in root.value)
    root.value = list({str(key.value): (key, value) for key, value in root.value}.values())
    return tuple(
        codes.REPEATED_KEY.at(key, f"{key} is written {count} times, and only the last counts", "remove the others")
        for key, count in counts.items()
        if count > 1
    )


def _parse(file: Path, text: str, may_repeat: KeysTest | None) -> Document:
    if len(text) > MAX_CHARACTERS:
        raise _PastLimit
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _LimitedComposer
    root = yaml.compose(text)
    if root is None:
        return Document(file, {}, {}, {})
    keys, values = {}, {}
    remarks: Diagnostics = ()
    if may_repeat and isinstance(root, MappingNode) and may_repeat([key.value for key, _ in root.value]):
        remarks = _without_repeats(root)
    # Walked before it is built: aliases can make a short text expand without bound.
    for count, (path, key, value) in enumerate(_walk("", root, root, 0)):
        if count > MAX_VALUES:
            raise _PastLimit
        keys[path] = _position(key)
        is_block = isinstance(value, MappingNode | SequenceNode) and not value.flow_style
        values[path] = _position(key if is_block else value)
    return Document(file, yaml.constructor.construct_document(root), keys, values, remarks=remarks)


def parse_document(file: Path, text: str, may_repeat: KeysTest | None = None) -> Document:
    """A repeated key is an error, unless it is one of the outermost and `may_repeat` holds for those."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parse(file, text, may_repeat)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        message = " ".join(str(error.problem or error.context).split(" with value ")[0].split())
        if message.startswith("duplicate key"):
            hint = "merge the two, or remove one"
        elif "'\\t'" in message:
            hint = "indent with spaces"
        else:
            hint = "fix the YAML here, or just before"
        raise error_in(file, codes.SYNTAX, message, hint, mark.line + 1, mark.column + 1) from None
    except (YAMLError, ValueError) as error:
        raise error_in(file, codes.SYNTAX, str(error).splitlines()[0], "save the file as UTF-8 YAML or JSON") from None
    except (_PastLimit, RecursionError):
        limits = f"{MAX_CHARACTERS >> 20} MiB, {MAX_VALUES} values or {MAX_DEPTH} levels"
        message = f"{file} is past the limits of {limits}"
        raise error_in(file, codes.FILE_UNREADABLE, message, "check that this is the right file") from None
