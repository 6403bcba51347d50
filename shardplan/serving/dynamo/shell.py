"""Finds one command's words in a shell script, and changes them without touching the rest."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError

_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\) | \$\{[^}]*+\} | `[^`]*+`"
_WORD = rf"""(?: '[^']*+' | "(?:\\.|{_SUBSTITUTION}|[^"\\])*+" | \\[^\n] | {_SUBSTITUTION} | [^\s|&;<>()'"\\] )++"""
_TOKEN = re.compile(
    rf"""
      (?P<gap> (?:[^\S\n]|\\\n)++ )
    | (?P<here_document> <<-?[ ]*['"]?(?P<mark>\w+)['"]?[^\n]*+\n (?:[^\n]*+\n)*? \t*(?P=mark)(?=\n|$) )
    | (?P<redirection> (?:[0-9]*+|&)[<>]++&?[ ]*+{_WORD} )
    | (?P<end> \#[^\n]*+ | [|&;()<>\n] )
    | (?P<word> {_WORD} )
    | (?P<stray> . )
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Word:
    text: str
    """The word without its quotes."""
    gap_start: int
    """Where the space or line continuation before it starts."""
    start: int
    end: int


def _unquoted(written: str) -> str:
    try:
        return " ".join(shlex.split(written))
    except ValueError:  # quotes inside a substitution, which shlex does not know
        return written


def commands_in(script: str) -> Iterator[tuple[Word, ...]]:
    """The words of each simple command, without its redirections."""
    words: list[Word] = []
    gap_start = 0
    for token in _TOKEN.finditer(script):
        if token["stray"]:
            message = f"the worker's shell line has an unclosed {token[0]}"
            raise ShardplanError(codes.CANNOT_EDIT.at("", message, "close the quote"))
        if token["word"]:
            words.append(Word(_unquoted(token[0]), gap_start, token.start(), token.end()))
        elif token["end"] or token["here_document"]:
            yield tuple(words)
            words = []
        if not token["gap"]:
            gap_start = token.end()
    yield tuple(words)


def _changed(script: str, word: Word, text: str) -> str:
    if "$" in text and "$" in re.sub(r"'[^']*'", "", script[word.start : word.end]):
        message = f"{word.text} must change, and quoting it anew would stop its variables from expanding"
        raise ShardplanError(codes.CANNOT_EDIT.at("", message, "write their values out"))
    return script[word.gap_start : word.start] + shlex.quote(text)


def rewritten(script: str, program: Word, words: Sequence[Word], slots: Sequence[str | None]) -> str:
    """The script with new arguments in place of `words`, which follow `program`.

    `slots` has the new text of each word, or None to remove it, and then the words to add.
    """
    pieces = [script[: program.end]]
    position = program.end
    for word, text in zip(words, slots, strict=False):
        pieces.append(script[position : word.gap_start])  # a redirection between two arguments
        if text == word.text:
            pieces.append(script[word.gap_start : word.end])
        elif text is not None:
            pieces.append(_changed(script, word, text))
        position = word.end
    added = (f" {shlex.quote(text)}" for text in slots[len(words) :] if text is not None)
    return "".join((*pieces, *added, script[position:]))
