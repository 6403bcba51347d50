"""Reads a spec, keeping what is right in it so that one pass can report every mistake."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pydantic import ValidationError

from shardplan.files.document import Document
from shardplan.files.validation import Place, describe_errors
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics
from shardplan.schemas.names import lineage
from shardplan.schemas.spec import Spec

# Put in place of a required section that is wrong, so that the other sections can still be checked.
_PLACEHOLDERS = {"model": {"source": "?"}, "cluster": {"device": "cpu"}}
# These diagnostics depend on most of the spec.
_GLOBAL_CODES = (codes.DOES_NOT_FIT.slug, codes.MAY_NOT_FIT.slug, codes.HOST_DOES_NOT_FIT.slug)
_PHASES = frozenset(("serving.prefill", "serving.decode"))


@dataclass(frozen=True)
class ParsedSpec:
    spec: Spec
    """The valid parts of the spec, with defaults in place of the invalid ones."""
    errors: Diagnostics
    dropped: frozenset[str]

    def follows_from_errors(self, found: Diagnostic) -> bool:
        """Whether a later diagnostic may be only an effect of what was dropped."""
        if found.code in _GLOBAL_CODES:
            return bool(self.dropped)
        if found.code == codes.MESH_SIZE.slug:
            return any(path.startswith(("cluster", "parallel")) for path in self.dropped)
        if found.path in _PHASES and any(path.startswith(("cluster", "serving")) for path in self.dropped - _PHASES):
            return True
        return any(path in lineage(found.path) for path in self.dropped)


def _without(content: object, places: Collection[Place]) -> object:
    if not places:
        return content
    if isinstance(content, Mapping):
        return {
            key: _without(value, [place[1:] for place in places if place[0] == key])
            for key, value in content.items()
            if (key,) not in places
        }
    assert isinstance(content, list)
    return [_without(item, [place[1:] for place in places if place[0] == index]) for index, item in enumerate(content)]


def _to_drop(place: Place, found: Diagnostic) -> Place:
    """The smallest part whose removal ends the error and shifts no list index."""
    if found.code == codes.MISSING_KEY.slug or (found.code == codes.INVALID_VALUE.slug and place[-1] == "scheme"):
        place = place[:-1] or place
    while len(place) > 1 and isinstance(place[-1], int):
        place = place[:-1]
    return place


def parse_spec(document: Document) -> ParsedSpec:
    if not isinstance(document.content, Mapping):
        error = codes.INVALID_VALUE.at("", "a spec should be a mapping", "start with the keys model and cluster")
        return ParsedSpec(Spec.model_validate(_PLACEHOLDERS), (error,), frozenset(_PLACEHOLDERS))
    # A section with every line commented out reads as null.
    content = {key: value for key, value in document.content.items() if value is not None}
    errors: Diagnostics = ()
    dropped: set[str] = set()
    while True:
        try:
            return ParsedSpec(Spec.model_validate(content), errors, frozenset(dropped))
        except ValidationError as error:
            found = describe_errors(error, content, Spec)
        errors = errors or tuple(found.values())
        places = {_to_drop(place, diagnostic) for place, diagnostic in found.items()}
        dropped |= {".".join(map(str, place)) for place in places}
        remaining = _without(content, places)
        assert isinstance(remaining, dict)
        repaired = _PLACEHOLDERS | remaining
        # If dropping changed nothing, only the placeholders are sure to end the loop.
        content = repaired if repaired != content else dict(_PLACEHOLDERS)
