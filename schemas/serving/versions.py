"""An engine's release number."""

import re
from typing import Annotated

from pydantic import BeforeValidator

Version = tuple[int, int, int]


def parse_version(text: str) -> Version | None:
    """Reads 0.31, v0.5.21 or 1.3.0rc29. What follows the numbers, as in an image's tag, is ignored."""
    found = re.fullmatch(
        r"v?([0-9]{1,4})\.([0-9]{1,4})(?:\.([0-9]{1,4}))?(?:(?:\.?[a-z]|[-+_])[-+._a-z0-9]*)?", text.lower()
    )
    return None if found is None else (int(found[1]), int(found[2]), int(found[3] or 0))


def version_text(version: Version) -> str:
    return ".".join(map(str, version))


def _checked(value: object) -> str:
    if not isinstance(value, str):  # YAML would read 0.30 as 0.3
        raise ValueError('should be in quotes, as in "0.30"')
    if parse_version(value) is None:
        raise ValueError("should be a release number, as in 0.31.0")
    return value


VersionText = Annotated[str, BeforeValidator(_checked)]
