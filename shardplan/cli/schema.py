"""`shardplan schema`."""

import json
from enum import StrEnum
from typing import Annotated

import typer
from pydantic import BaseModel

from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan, ServingPlan
from shardplan.schemas.spec import Spec


class Document(StrEnum):
    SPEC = "spec"
    PLAN = "plan"
    SERVING_PLAN = "serving-plan"
    LOCK = "lock"
    DIAGNOSTIC = "diagnostic"


_RECORDS: dict[Document, type[BaseModel]] = {
    Document.SPEC: Spec,
    Document.PLAN: Plan,
    Document.SERVING_PLAN: ServingPlan,
    Document.LOCK: ModelLock,
    Document.DIAGNOSTIC: Diagnostic,
}


def schema(document: Annotated[Document, typer.Argument()] = Document.SPEC) -> None:
    """Print a JSON Schema, for completion and checks in an editor."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | _RECORDS[document].model_json_schema(), indent=2))
