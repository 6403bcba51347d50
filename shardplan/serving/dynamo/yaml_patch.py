"""Edits YAML text to hold new values, and changes only the characters that must change.

A library's round trip would re-indent the whole file, and lose the comments on whatever is removed.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from shardplan.serving.dynamo.yaml_text import block_lines, inline, loader, restyled

Splice = tuple[int, int, str]
"""The start and end of a span of text, and its replacement."""
Entry = tuple[Node, Node]
"""A key and its value. For a list item, both are the item."""


@dataclass(frozen=True)
class _Alias:
    anchor: str
    start: int
    end: int
    in_flow: bool
    parent_start: int


class _Shared(Exception):
    """A node that must change is also used elsewhere, through an alias."""

    def __init__(self, node: Node) -> None:
        self.node = node


def _aliases(text: str) -> Iterator[_Alias]:
    if "*" not in text:
        return
    parents: list[CollectionStartEvent] = []
    for event in loader().parse(text):
        if isinstance(event, CollectionStartEvent):
            parents.append(event)
        elif isinstance(event, CollectionEndEvent):
            parents.pop()
        elif isinstance(event, AliasEvent):
            span = event.start_mark.index, event.end_mark.index
            yield _Alias(event.anchor, *span, bool(parents[-1].flow_style), parents[-1].end_mark.index)


def _entries(node: Node) -> list[Entry]:
    if isinstance(node, ScalarNode):
        return []
    return list(node.value) if isinstance(node, MappingNode) else [(item, item) for item in node.value]


def _is_flow(node: Node) -> bool:
    return isinstance(node, MappingNode | SequenceNode) and bool(node.flow_style)


def _descendants(node: Node) -> Iterator[Node]:
    yield node
    for key, value in _entries(node):
        if key is not value:
            yield key
        yield from _descendants(value)


def _spliced(text: str, splices: Sequence[Splice]) -> str:
    pieces = []
    position = 0
    for start, end, replacement in sorted(splices, key=lambda splice: splice[:2]):
        pieces += [text[position:start], replacement]
        position = max(position, end)
    return "".join((*pieces, text[position:]))


class _Patcher:
    def __init__(self, text: str) -> None:
        self.text = text
        self.aliases = list(_aliases(text))

    def _column(self, index: int) -> int:
        return index - self.text.rfind("\n", 0, index) - 1

    def _next_line(self, index: int) -> int:
        return self.text.index("\n", index - 1) + 1

    def _require_unshared(self, *nodes: Node) -> None:
        for node in nodes:
            if any(alias.anchor == node.anchor for alias in self.aliases):
                raise _Shared(node)

    def _end(self, entry: Entry) -> int:
        """Where an entry's own text ends. A block's end mark lies past the comments that follow it."""
        key, value = entry
        if key is value:
            self._require_unshared(value)
        elif value.start_mark.index < key.start_mark.index:  # an alias has the marks of its anchor
            return next(alias.end for alias in self.aliases if alias.start > key.start_mark.index)
        if isinstance(value, ScalarNode) and not value.value and not value.style:
            return self.text.index(":", key.end_mark.index) + 1
        if isinstance(value, ScalarNode) or _is_flow(value):
            return len(self.text[: value.end_mark.index].rstrip())
        return self._end(_entries(value)[-1])

    def _start(self, parent: Node, entry: Entry) -> int:
        self._require_unshared(entry[0])
        start: int = entry[0].start_mark.index
        if isinstance(parent, SequenceNode) and not _is_flow(parent):
            return self.text.rindex("-", 0, start)
        return start

    def _comments(self, entry: Entry, start: int, end: int) -> list[str]:
        """The comments from `start` to `end`. Scalars are blanked first, since they may contain `#`."""
        text = self.text[start:end]
        for node in (entry[0], *_descendants(entry[1])):
            if isinstance(node, ScalarNode):
                first, last = node.start_mark.index - start, node.end_mark.index - start
                text = text[:first] + " " * (last - first) + text[last:]
        return re.findall(r"#.*", text)

    def _removed(self, parent: Node, entries: list[Entry], index: int, first_kept: int) -> Iterator[Splice]:
        """Removes `entries[index]` and keeps its comments. `first_kept` indexes the first entry that stays."""
        entry = entries[index]
        self._require_unshared(*_descendants(entry[1]))
        start, end = self._start(parent, entry), self._end(entry)
        if _is_flow(parent):
            # The comma on one side goes too, and with it the white space, unless that holds a comment.
            if index < first_kept:
                gap = end, self._start(parent, entries[index + 1])
            else:
                gap = self._end(entries[index - 1]), start
            between = self.text[gap[0] : gap[1]]
            yield min(start, gap[0]), max(end, gap[1]), between.replace(",", "", 1) if "#" in between else ""
            return
        end = self._next_line(end)
        indent = " " * self._column(start)
        comments = self._comments(entry, start, end)
        if self.text[start - len(indent) : start] == indent:
            yield start - len(indent), end, "".join(f"{indent}{comment}\n" for comment in comments)
        else:  # the first key of a list item, whose dash must stay
            rest = self.text[end:]
            yield start, end + len(rest) - len(rest.lstrip()), "".join(f"{comment}\n{indent}" for comment in comments)

    def _added(self, parent: Node, after: Entry, values: object) -> Splice:
        end = self._end(after)
        if _is_flow(parent):
            return end, end, f", {inline(values)[1:-1]}"
        indent = " " * self._column(self._start(parent, after))
        line = self._next_line(end)
        return line, line, "".join(f"{indent}{text}\n" for text in block_lines(values))

    def _owner(self, node: Node, key: object) -> tuple[Node, int] | None:
        """The mapping that holds `key`, and its index there. That may be one merged in by `<<`."""
        names = [name.value for name, _ in node.value]
        if str(key) in names:
            self._require_unshared(node)
            return node, names.index(str(key))
        for merged in (value for name, value in node.value if name.value == "<<"):
            for source in merged.value if isinstance(merged, SequenceNode) else [merged]:
                if found := self._owner(source, key):
                    self._require_unshared(merged, source)
                    return found
        return None

    def _mapping(self, node: Node, old: dict[object, object], new: dict[object, object]) -> Iterator[Splice]:
        for key in old:
            if (key not in new or old[key] != new[key]) and (found := self._owner(node, key)):
                owner, index = found
                entries = _entries(owner)
                if key in new:
                    yield from self.changes(entries[index], old[key], new[key], _is_flow(owner))
                elif len(entries) > 1:
                    yield from self._removed(owner, entries, index, first_kept=1 if index == 0 else 0)
        if added := {key: value for key, value in new.items() if key not in old}:
            yield self._added(node, _entries(node)[-1], added)

    def _sequence(self, node: Node, old: list[object], new: list[object]) -> Iterator[Splice]:
        entries = _entries(node)
        first_kept = 0
        matcher = SequenceMatcher(None, list(map(repr, old)), list(map(repr, new)), autojunk=False)
        steps = matcher.get_opcodes()
        if steps[0][0] == "insert":  # there is no item to add after, so pair the items in order
            steps = [("replace", 0, len(old), 0, len(new))]
        for _, start, end, new_start, new_end in steps:
            paired = min(end - start, new_end - new_start)
            if start == 0 and paired == 0:  # the list loses its first items
                first_kept = end
            for index, value in enumerate(new[new_start : new_start + paired], start):
                yield from self.changes(entries[index], old[index], value, _is_flow(node))
            for index in range(start + paired, end):
                yield from self._removed(node, entries, index, first_kept)
            if added := new[new_start + paired : new_end]:
                yield self._added(node, entries[end - 1], added)

    def changes(self, entry: Entry, old: object, new: object, in_flow: bool) -> Iterator[Splice]:
        key, node = entry
        if old == new:
            return
        self._require_unshared(node)
        start, end = node.start_mark.index, node.end_mark.index
        if isinstance(old, dict) and isinstance(new, dict) and old and new:
            yield from self._mapping(node, old, new)
        elif isinstance(old, list) and isinstance(new, list) and old and new:
            yield from self._sequence(node, old, new)
        elif isinstance(node, ScalarNode) and old is not None:
            yield start, end, restyled(self.text[start:end], node.style, new, in_flow)
        else:  # empty before or after
            yield self.text.index(":", key.end_mark.index) + 1, self._end(entry), f" {inline(new)}"

    def expanded(self, node: Node) -> str:
        """The text with each alias of `node` spelled out."""
        value = loader().constructor.construct_document(node)

        def spelled(alias: _Alias) -> Splice:
            if alias.in_flow or not isinstance(value, dict | list) or not value:
                return alias.start, alias.end, inline(value)
            indent = " " * (self._column(alias.parent_start) + 2)
            line = self._next_line(alias.end)
            comment = self.text[alias.end : line]
            start = len(self.text[: alias.start].rstrip(" "))
            return start, line, comment + "".join(f"{indent}{text}\n" for text in block_lines(value))

        return _spliced(self.text, [spelled(alias) for alias in self.aliases if alias.anchor == node.anchor])


def patched(text: str, old: object, new: object) -> str:
    """Edits `text`, a YAML document that parses as `old`, to parse as `new`. The caller must check that it does."""
    ending = "" if text.endswith("\n") else "\n"
    text += ending
    while True:
        patcher = _Patcher(text)
        root = loader().compose(text)
        try:
            return _spliced(text, list(patcher.changes((root, root), old, new, False))).removesuffix(ending)
        except _Shared as shared:
            text = patcher.expanded(shared.node)
