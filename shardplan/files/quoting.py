"""Makes a user's text safe to write into a YAML file or to use as a name."""

import io
import re
import sys

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString


def yaml_quoted(text: str) -> str:
    """A double-quoted scalar on one line, which every YAML reader takes as a string."""
    yaml, written = YAML(), io.StringIO()
    yaml.width = sys.maxsize
    yaml.dump([DoubleQuotedScalarString(text)], written)
    return written.getvalue().removeprefix("- ").rstrip("\n")


def plain_name(text: str) -> str:
    """A name that is valid for a Slurm job, and as a DNS label with a pod's number after it."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower())[:40].strip("-")
    return name if name[:1].isalpha() else f"job-{name}".strip("-")
