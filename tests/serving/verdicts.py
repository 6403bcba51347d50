"""Judges a config in one call."""

import shlex

from shardplan.compiler.devices import GPUS
from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import judge
from shardplan.schemas.base import GIB
from shardplan.schemas.serving import parse_mapping
from shardplan.schemas.serving.versions import parse_version
from shardplan.serving.shapes import shape_of

H100 = {"memory_bytes": 80 * GIB, "device": "h100-80gb", "hardware": GPUS["h100-80gb"]}


def verdict(config, label, engine=None, arguments="", **needs):
    """`engine` is a name, which a release may follow."""
    name, _, release = (engine or "").partition(" ")
    chosen = ENGINES[name].at(parse_version(release)) if name else None
    return judge(
        shape_of(config), parse_mapping(label), Needs(chosen, Arguments(tuple(shlex.split(arguments))), **needs)
    )


def codes(found, severity="error"):
    return {each.code for each in found.diagnostics if each.severity == severity}
