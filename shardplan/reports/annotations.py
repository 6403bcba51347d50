"""Diagnostics for a CI service: GitHub's workflow commands, and SARIF 2.1.0."""

import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from shardplan.reports.catalog import all_codes
from shardplan.schemas.diagnostic import Diagnostic

_IN_MESSAGES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTIES = _IN_MESSAGES | str.maketrans({":": "%3A", ",": "%2C"})


def _in_checkout(file: str) -> Path:
    """Both services name a file from the checkout's root, which is where a job runs."""
    path = Path(file)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def as_github(found: Diagnostic) -> str:
    file = found.file and _in_checkout(found.file).as_posix()
    place = {"file": file, "line": found.line, "col": found.column, "title": found.code}
    properties = ",".join(f"{key}={str(value).translate(_IN_PROPERTIES)}" for key, value in place.items() if value)
    message = f"{found.message}\nhint: {found.hint}".translate(_IN_MESSAGES)
    return f"::{'notice' if found.severity == 'note' else found.severity} {properties}::{message}"


def _result(found: Diagnostic) -> dict[str, object]:
    path = _in_checkout(found.file or ".")
    location = {
        "artifactLocation": {"uri": path.as_uri() if path.is_absolute() else quote(path.as_posix())},
        "region": {"startLine": found.line or 1, "startColumn": found.column or 1},
    }
    return {
        "ruleId": found.code,
        "level": found.severity,
        "message": {"text": f"{found.message}\nhint: {found.hint}"},
        "locations": [{"physicalLocation": location}],
    }


def as_sarif(diagnostics: Sequence[Diagnostic]) -> str:
    used = {found.code for found in diagnostics}
    rules = [
        {"id": slug, "shortDescription": {"text": code.description}, "defaultConfiguration": {"level": code.severity}}
        for slug, code in all_codes().items()
        if slug in used
    ]
    run = {"tool": {"driver": {"name": "shardplan", "rules": rules}}, "results": list(map(_result, diagnostics))}
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2)
