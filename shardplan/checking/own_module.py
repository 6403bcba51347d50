"""Compiles a plan for a module that the caller builds and runs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import nn

from shardplan.checking.report import Report
from shardplan.checking.specs import compile_training
from shardplan.files.document import Document, parse_document
from shardplan.files.specs import parse_spec
from shardplan.files.text import read_text
from shardplan.models.inspection.own_module import record_module
from shardplan.models.sources import find_weights
from shardplan.runtime.building.own_module import ModuleOrFactory, build_skeleton
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.spec import Spec

# Without a `model` section, no weight file is read.
_DEFAULT_MODEL = {"source": ".", "init": "random"}


def _document(spec: Mapping[str, object] | Path | str) -> Document:
    if isinstance(spec, Mapping):
        document = Document(Path("spec"), spec, {}, {})
    else:
        document = parse_document(Path(spec), read_text(Path(spec)))
    content = document.content
    if isinstance(content, Mapping) and content.get("model") is None:
        return replace(document, content={**content, "model": _DEFAULT_MODEL})
    return document


def compile_module(module: ModuleOrFactory, spec: Mapping[str, object] | Path | str) -> Report:
    """The plan for a module, or for a function that builds one. `spec` is a spec's content or its file.

    The module is left as it is. A function is called with its parameters on the meta device.
    """
    try:
        document = _document(spec)
    except ShardplanError as error:
        return Report(error.diagnostics)
    parsed = parse_spec(document)
    folder = document.file.parent

    def lock_of_module(valid: Spec) -> ModelLock:
        source = find_weights(valid.model, folder)
        built = module if isinstance(module, nn.Module) else build_skeleton(module)
        return ModelLock(source=source, graph=record_module(built))

    if parsed.errors:
        report = Report(parsed.errors)
    else:
        report = Report.of(compile_training(parsed.spec, folder, None, lock_of_module))
    if isinstance(spec, Mapping):
        return report
    return Report(tuple(map(document.locate, report.diagnostics)), report.compiled)
