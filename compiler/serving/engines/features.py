"""Which architectures an engine's own classes lack a feature for."""

from functools import cache
from typing import Literal

from shardplan.compiler.serving.engines.lacking import LACKING
from shardplan.schemas.serving.versions import Version


@cache
def _lacking(engine: str, version: Version, feature: str) -> frozenset[str]:
    """By the newest recorded release up to this one, or else by the oldest."""
    releases = LACKING[engine]
    nearest = max((each for each in releases if each <= version), default=min(releases))
    return frozenset(releases[nearest][feature].split())


def lacks(engine: str, version: Version, feature: Literal["pipeline", "lora"], architecture: str) -> bool:
    return architecture in _lacking(engine, version, feature)
