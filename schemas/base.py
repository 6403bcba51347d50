"""The base class and the small types that every record uses."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, JsonValue, PlainSerializer


class Frozen(BaseModel):
    """An immutable record. A new field needs a default, and a released default never changes: see `identity.py`."""

    # defer_build: a command pays only for the validators it uses.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def fields_except(self, *names: str) -> dict[str, Any]:
        """Constructor arguments for a changed copy, as in `Spec(**spec.fields_except("output"), output="runs/a")`.

        mypy and pydantic check the new values, which they do not with `model_copy(update=...)`.
        """
        return {name: getattr(self, name) for name in self.model_fields_set.difference(names)}


FORMAT_VERSION = 2


class Versioned(Frozen):
    """A record that is stored as a file of its own. `files/formats` reads, writes and migrates it."""

    format_version: Literal[2] = 2


class Unhashed(Enum):
    """Marks a field, as in `Annotated[int, Unhashed.RESUMABLE]`, that a plan's identities leave out."""

    COMMENTARY = auto()
    """The field is only for the reader, and is in neither the fingerprint nor the job id."""
    RESUMABLE = auto()
    """The field may change when a job resumes. It is in the fingerprint, and not in the job id."""
    GUARD = auto()
    """The field can only make a job be refused, and never changes a result. It is in neither identity."""


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Count = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_refuse_bool)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_refuse_bool)]
Integer = Annotated[int, Field(gt=-(2**63), lt=2**63), BeforeValidator(_refuse_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_bool)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_refuse_bool)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_refuse_bool)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


def _pairs_from_mapping(value: object) -> object:
    if isinstance(value, Mapping):
        # YAML reads an unquoted 2026-03-31 as a date.
        return tuple((name, each.isoformat() if hasattr(each, "isoformat") else each) for name, each in value.items())
    if isinstance(value, tuple):
        return value
    raise ValueError("should map names to values")


NamedValues = Annotated[
    tuple[tuple[str, JsonValue], ...],
    BeforeValidator(_pairs_from_mapping, json_schema_input_type=dict[str, Any]),
    PlainSerializer(dict),
]
"""A mapping in a file, and immutable pairs in memory."""


def chosen_by(key: str, default: str) -> Discriminator:
    """Picks the member of a union that is tagged `key=value`, so that errors speak of that member alone."""

    def tag(section: object) -> str:
        value = section.get(key, default) if isinstance(section, Mapping) else getattr(section, key, default)
        return f"{key}={'none' if value is None else value}"

    return Discriminator(tag)


GIB = 2**30


class Rule(Frozen):
    pattern: str
    """A module or parameter name, with `*` for a layer number."""
    value: str
