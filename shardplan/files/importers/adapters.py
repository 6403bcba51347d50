"""Reads a spec's adapter from a peft or NeMo config."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from shardplan.files.document import parse_document
from shardplan.files.importers.nemo import from_nemo, peft_section
from shardplan.files.importers.peft import from_peft
from shardplan.files.importers.translation import Entry
from shardplan.files.paths import under
from shardplan.files.text import read_text
from shardplan.files.validation import describe_errors
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, ShardplanError
from shardplan.schemas.saved_adapter import OWN_CONFIG, PEFT_CONFIG
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.adapters import Adapter, AdapterFile, Mergeable


def _entries(content: object, diagnostics: list[Diagnostic], spec_sets_rows: bool) -> list[Entry]:
    if isinstance(content, Mapping) and "peft_type" in content:
        return from_peft(content, diagnostics, spec_sets_rows)
    if isinstance(content, Mapping) and (path := peft_section(content)):
        return from_nemo(content, path, diagnostics)
    message = "the file has neither peft's peft_type nor NeMo's model.peft"
    diagnostics.append(codes.INVALID_VALUE.at("", message, "name an adapter_config.json or a NeMo config"))
    return []


def _errors_under_original_keys(error: ValidationError, entry: Entry) -> Iterator[Diagnostic]:
    for (key, *_), found in describe_errors(error, entry.options, Spec).items():
        place = entry.places.get(str(key), "")
        yield found.with_path(place).reworded(found.message.replace(str(key), place, 1))


def _adapters(entries: list[Entry], asked: AdapterFile, diagnostics: list[Diagnostic]) -> Iterator[Adapter]:
    for entry in entries:
        try:
            adapter: Adapter = TypeAdapter(Adapter).validate_python({"scheme": entry.scheme, **entry.options})
        except ValidationError as error:
            diagnostics += _errors_under_original_keys(error, entry)
            continue
        from_spec: dict[str, object] = {"init_from": asked.init_from}
        if isinstance(adapter, Mergeable):
            from_spec["merge"] = asked.merge
        yield type(adapter).model_validate(adapter.fields_except(*from_spec) | from_spec)


def with_adapter_read(spec: Spec, spec_folder: Path) -> tuple[Spec, Diagnostics]:
    """The spec with the adapters of its `adapter.file` written out, and notes about them."""
    if not isinstance(asked := spec.adapter, AdapterFile):
        return spec, ()
    file = under(spec_folder, asked.file)
    file = file / PEFT_CONFIG if file.is_dir() else file
    if not file.is_file():
        hint = "a relative path starts at the spec's folder"
        raise ShardplanError(codes.FILE_UNREADABLE.at("adapter.file", f"{file} is not a file", hint))
    document = parse_document(file, read_text(file))
    found: list[Diagnostic] = []
    names_tokens = bool(spec.tokenizer.add_tokens) or spec.tokenizer.train_tokens != "auto"
    # The token rows of our own export followed from a spec's tokenizer, as they will again.
    spec_sets_rows = names_tokens or file.with_name(OWN_CONFIG).exists()
    adapters = tuple(_adapters(_entries(document.content, found, spec_sets_rows), asked, found))
    if errors := [document.locate(each) for each in found if each.severity == "error"]:
        raise ShardplanError(*errors)
    if asked.merge and not all(isinstance(adapter, Mergeable) for adapter in adapters):
        message = f"the adapter of {asked.file} cannot be merged into the model"
        raise ShardplanError(codes.ADAPTER_CONFLICT.at("adapter.merge", message, "remove merge"))
    return Spec(**spec.fields_except("adapter"), adapter=adapters), tuple(found)
