"""Applies a mapping to the text of a deployment file."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardplan.files.document import MAX_CHARACTERS, Document, parse_document
from shardplan.files.text import error_in
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.serving.dynamo.deployment import EditedDeployment, edit_deployment
from shardplan.serving.dynamo.workers import KIND, section_at
from shardplan.serving.dynamo.yaml_patch import patched
from shardplan.serving.request import DeployRequest


def _deployments_in(file: Path, parts: list[str]) -> Iterator[tuple[int, Document]]:
    for index, part in enumerate(parts):
        if KIND in part:
            # Blank lines replace the earlier parts, so that line numbers are those of the file.
            earlier_lines = "".join(parts[:index]).count("\n")
            document = parse_document(file, "\n" * earlier_lines + part)
            if section_at(document.content).get("kind") == KIND:
                yield index, document


def _reads_as(file: Path, text: str, content: object) -> bool:
    with suppress(ShardplanError):
        return parse_document(file, text).content == content
    return False


def edit_text(file: Path, text: str, request: DeployRequest) -> tuple[str, EditedDeployment]:
    """The file's new text, and what was edited. Other resources in the file stay as they are."""
    if len(text) > MAX_CHARACTERS:
        message = f"{file} is past the limit of {MAX_CHARACTERS >> 20} MiB"
        raise error_in(file, codes.NOT_A_DEPLOYMENT, message, "put the deployment in a file of its own")
    parts = re.split(r"^(?=---(?:\s|$))", text, flags=re.MULTILINE)
    found = list(_deployments_in(file, parts))
    if len(found) != 1:
        message = f"{file} holds {len(found) or 'no'} resources of kind {KIND}"
        raise error_in(file, codes.NOT_A_DEPLOYMENT, message, "name a file that holds exactly one")
    index, document = found[0]
    try:
        edited = edit_deployment(section_at(document.content), request)
    except ShardplanError as error:
        raise ShardplanError(*map(document.locate, error.diagnostics)) from None
    parts[index] = patched(parts[index], document.content, edited.document)
    if not _reads_as(file, parts[index], edited.document):
        message = f"the YAML of the worker {edited.worker} cannot be edited without changing something else"
        raise error_in(file, codes.CANNOT_EDIT, message, "write the worker without tags or merge keys")
    return "".join(parts), edited
