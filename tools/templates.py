"""Holds each .jinja file in a folder against the rule for chat, applied naively: `python -m tools.templates FOLDER`.

It prints how many examples each kind of conversation becomes, or `-` where it is rightly refused.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.data.naive_rule import CONVERSATIONS, held_against_the_rule
from tests.data.projects import Project


def main(folder: Path) -> None:
    print(*CONVERSATIONS, sep=", ")
    for file in sorted(folder.glob("*.jinja")):
        with TemporaryDirectory() as name:
            project = Project(Path(name)).with_tokenizer(file.read_text())
            counts = [held_against_the_rule(project, row) for row in CONVERSATIONS.values()]
        print(f"{file.stem:24}", *(f"{count or '-':>3}" for count in counts), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
