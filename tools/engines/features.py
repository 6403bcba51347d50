"""Writes the compiler's table of the architectures that lack a feature, from the engines' own classes."""

import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

from shardplan.schemas.serving.versions import parse_version
from tools.engines.environments import Release
from tools.engines.oracle import Oracle

TABLE = Path(__file__).parents[2] / "compiler" / "serving" / "engines" / "lacking.py"
# Draft models for speculative decoding, and models that do not generate text, are never the model of a mapping.
_NOT_SERVED = re.compile(
    r"MTP|Draft|DSpark|DFl|[Ee]agle|NextN|Assistant|XPress|Embedding|Reward|Classification|(?<!LMHead)(?<!Chat)Model$"
)


def lacking_in(oracle: Oracle) -> dict[str, list[str]]:
    """For each feature, the architectures without it."""
    answer = oracle.ask("features")
    if not answer.features:
        raise SystemExit(f"{oracle.release} did not list its architectures: {answer.refusal}")
    lacking: dict[str, list[str]] = {}
    for architecture, features in sorted(answer.features.items()):
        for feature, has_it in features.items():
            if not has_it and not _NOT_SERVED.search(architecture):
                lacking.setdefault(feature, []).append(architecture)
    return lacking


def write_table(lacking: Mapping[Release, dict[str, list[str]]]) -> None:
    lines = [
        '"""The architectures that lack a feature. `scripts/test-engines --update` writes this file."""',
        "",
        "from shardplan.schemas.serving.versions import Version",
        "",
        "LACKING: dict[str, dict[Version, dict[str, str]]] = {",
    ]
    for engine in dict.fromkeys(release.engine for release in lacking):
        lines.append(f'    "{engine}": {{')
        for release in (each for each in lacking if each.engine == engine):
            lines.append(f"        {parse_version(release.version)}: {{")
            for feature, names in lacking[release].items():
                wrapped = textwrap.wrap(" ".join(names), 120, initial_indent=" " * 16, subsequent_indent=" " * 16)
                lines += [f'            "{feature}": """', *wrapped, '            """,']
            lines.append("        },")
        lines.append("    },")
    TABLE.write_text("\n".join([*lines, "}", ""]))
