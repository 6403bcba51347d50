"""Applies a mapping to the text of a deployment file."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shardplan.files.document import MAX_CHARACTERS, Document, parse_document
from shardplan.files.text import error_in
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.serving.dynamo.dependents import COMPUTE_DOMAIN, domains_left_alone, resized_domain
from shardplan.serving.dynamo.deployment import EditedDeployment, edit_deployment
from shardplan.serving.dynamo.settings_files import CONFIG_MAP
from shardplan.serving.dynamo.workers import KIND, Section, section_at
from shardplan.serving.dynamo.yaml_patch import patched
from shardplan.serving.request import DeployRequest


def _resources_in(file: Path, parts: list[str], kind: str) -> Iterator[tuple[int, Document]]:
    for index, part in enumerate(parts):
        if re.search(rf"kind\W+{kind}", part):
            # Blank lines replace the earlier parts, so that line numbers are those of the file.
            earlier_lines = "".join(parts[:index]).count("\n")
            document = parse_document(file, "\n" * earlier_lines + part)
            if section_at(document.content).get("kind") == kind:
                yield index, document


def _config_maps_in(file: Path, parts: list[str]) -> Iterator[tuple[str, Section]]:
    """The name and the files of each. One that does not parse, such as a Helm template, is passed over."""
    for part in parts:
        with suppress(ShardplanError):
            for _, each in _resources_in(file, [part], CONFIG_MAP):
                yield str(section_at(each.content, "metadata").get("name")), section_at(each.content, "data")


def _rewritten(file: Path, text: str, old: object, new: object, subject: str) -> str:
    edited = patched(text, old, new)
    with suppress(ShardplanError):
        if parse_document(file, edited).content == new:
            return edited
    message = f"the YAML of {subject} cannot be edited without changing something else"
    raise error_in(file, codes.CANNOT_EDIT, message, "write it without tags or merge keys")


def edit_text(file: Path, text: str, request: DeployRequest) -> tuple[str, EditedDeployment]:
    """The file's new text, and what was edited. Of its other resources, only compute domains change."""
    if len(text) > MAX_CHARACTERS:
        message = f"{file} is past the limit of {MAX_CHARACTERS >> 20} MiB"
        raise error_in(file, codes.NOT_A_DEPLOYMENT, message, "put the deployment in a file of its own")
    parts = re.split(r"^(?=---(?:\s|$))", text, flags=re.MULTILINE)
    found = list(_resources_in(file, parts, KIND))
    if len(found) != 1:
        message = f"{file} holds {len(found) or 'no'} resources of kind {KIND}"
        raise error_in(file, codes.NOT_A_DEPLOYMENT, message, "name a file that holds exactly one")
    index, document = found[0]
    config_maps = dict(_config_maps_in(file, parts))
    try:
        edited = edit_deployment(section_at(document.content), request, config_maps)
    except ShardplanError as error:
        raise ShardplanError(*map(document.locate, error.diagnostics)) from None
    domains = [(at, section_at(each.content)) for at, each in _resources_in(file, parts, COMPUTE_DOMAIN)]
    parts[index] = _rewritten(file, parts[index], document.content, edited.document, f"the worker {edited.worker}")
    notes = list(domains_left_alone(edited.change, [domain for _, domain in domains]))
    for at, domain in domains:
        if resized := resized_domain(domain, edited.change):
            parts[at] = _rewritten(file, parts[at], domain, resized[0], f"the {COMPUTE_DOMAIN}")
            notes.append(resized[1])
    return "".join(parts), replace(edited, diagnostics=(*edited.diagnostics, *notes))
