"""`shardplan schema`."""

import ast
import inspect
import json
from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise
from typing import Annotated

import typer
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import ModelSchema

from shardplan.files.formats import WRITTEN_BY
from shardplan.schemas.base import Frozen, Versioned
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan, ServingPlan
from shardplan.schemas.spec import Spec


class DocumentKind(StrEnum):
    SPEC = "spec"
    PLAN = "plan"
    SERVING_PLAN = "serving-plan"
    LOCK = "lock"
    DIAGNOSTIC = "diagnostic"


_RECORDS: dict[DocumentKind, type[BaseModel]] = {
    DocumentKind.SPEC: Spec,
    DocumentKind.PLAN: Plan,
    DocumentKind.SERVING_PLAN: ServingPlan,
    DocumentKind.LOCK: ModelLock,
    DocumentKind.DIAGNOSTIC: Diagnostic,
}


_WRITTEN_BY_SCHEMA = {
    "description": "The versions of shardplan, torch and transformers that wrote the file. No hash covers them.",
    "type": "object",
    "additionalProperties": {"type": "string"},
}


def _field_docstrings(record: type[BaseModel]) -> Iterator[tuple[str, str]]:
    for owner in (each for each in reversed(record.__mro__) if issubclass(each, Frozen)):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        for pair in pairwise(getattr(definition, "body", ())):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    yield name, inspect.cleandoc(text)


class _Described(GenerateJsonSchema):
    """Adds field docstrings as descriptions. pydantic would read them at import, which slows every command."""

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        for name, text in _field_docstrings(schema["cls"]):
            described.get("properties", {}).get(name, {})["description"] = text
        return described


def schema(document: Annotated[DocumentKind, typer.Argument()] = DocumentKind.SPEC) -> None:
    """Print a JSON Schema, for completion and checks in an editor."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    record = _RECORDS[document]
    described = record.model_json_schema(schema_generator=_Described)
    if issubclass(record, Versioned):
        described["properties"][WRITTEN_BY] = _WRITTEN_BY_SCHEMA
    print(json.dumps(dialect | described, indent=2))
