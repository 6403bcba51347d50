"""Compiles a plan for a module that the caller builds and runs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from returns.result import Failure
from torch import nn

from shardplan.checking.report import Report
from shardplan.compiler.compile import compile_plan
from shardplan.compiler.verifier import broken_invariants
from shardplan.files.document import Document, parse_document
from shardplan.files.importers.adapters import with_adapter_read
from shardplan.files.specs import parse_spec
from shardplan.files.text import read_text
from shardplan.models.inspection.own_module import record_module
from shardplan.models.sources import find_weights
from shardplan.runtime.building.own_module import ModuleOrFactory, build_skeleton
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError
from shardplan.schemas.graph import ModelLock

# Without a `model` section, no weight file is read.
_OWN_VALUES = {"source": ".", "init": "random"}


def _document(spec: Mapping[str, object] | Path | str) -> Document:
    if isinstance(spec, Mapping):
        document = Document(Path("spec"), spec, {}, {})
    else:
        document = parse_document(Path(spec), read_text(Path(spec)))
    content = document.content
    if isinstance(content, Mapping) and content.get("model") is None:
        return replace(document, content={**content, "model": _OWN_VALUES})
    return document


def compile_module(module: ModuleOrFactory, spec: Mapping[str, object] | Path | str) -> Report:
    """The plan for a module, or for a function that builds one. `spec` is a spec's content or its file.

    The module is left as it is. A function is called with its parameters on the meta device.
    """

    def located(diagnostics: Diagnostics) -> Diagnostics:
        return diagnostics if isinstance(spec, Mapping) else tuple(map(document.locate, diagnostics))

    try:
        document = _document(spec)
        parsed = parse_spec(document)
        if parsed.errors:
            return Report(located(parsed.errors))
        job, notes = with_adapter_read(parsed.spec, document.file.parent)
        source = find_weights(job.model, document.file.parent)
        graph = record_module(module if isinstance(module, nn.Module) else build_skeleton(module))
    except ShardplanError as error:
        return Report(error.diagnostics)
    result = compile_plan(job, ModelLock(source=source, graph=graph), notes=notes)
    if isinstance(result, Failure):
        return Report(located(result.failure()))
    plan = result.unwrap()
    broken = broken_invariants(plan)
    return Report(located(plan.diagnostics + broken), None if broken else plan)
