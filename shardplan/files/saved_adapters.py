"""Checks that the adapter which `init_from` names matches the plan, without torch."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardplan.files.formats import parse_record
from shardplan.files.paths import under
from shardplan.files.saved_token_rows import SavedRows, lost_rows, saved_rows
from shardplan.files.text import read_text
from shardplan.files.weight_headers import read_header
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
from shardplan.schemas.peft_layout import PeftTensor, peft_tensors
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import ResolvedAdapter, ResolvedLora, ResolvedMlpHead, spec_adapters, token_rows_in
from shardplan.schemas.saved_adapter import (
    OWN_CONFIG,
    OWN_WEIGHTS,
    PEFT_CONFIG,
    PEFT_PREFIX,
    PEFT_WEIGHTS,
    SavedAdapter,
)

Shapes = Mapping[str, tuple[int, ...]]

_SETTINGS = {"alpha", "rslora", "dora", "norm_position", "position_strategy"}
_UNREADABLE = (ShardplanError, OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class _SafetensorsFile:
    file: Path
    shapes: Shapes
    spans: Mapping[str, tuple[int, int]]

    def bytes_of(self, key: str) -> bytes:
        start, end = self.spans[key]
        with self.file.open("rb") as content:
            content.seek(start)
            return content.read(end - start)


def adapter_weights_file(folder: Path) -> Path:
    """Our file if there is one, or else peft's."""
    return folder / (OWN_WEIGHTS if (folder / OWN_WEIGHTS).exists() else PEFT_WEIGHTS)


def _read_header(file: Path) -> _SafetensorsFile:
    tensors = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in read_header(file).items()}
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    return _SafetensorsFile(file, shapes, {key: (tensor.start, tensor.stop) for key, tensor in tensors.items()})


def token_rows_saved_in(folder: Path) -> list[SavedRows]:
    """Empty if the adapter has none, or cannot be read."""
    try:
        return saved_rows(folder, _read_header(adapter_weights_file(folder)).shapes.keys())
    except _UNREADABLE:
        return []


def _other_scale(adapter: ResolvedLora, folder: Path) -> Iterator[str]:
    with suppress(ShardplanError, ValueError, KeyError, TypeError):
        config = json.loads(read_text(folder / PEFT_CONFIG))
        if (config["lora_alpha"], config.get("use_rslora", False)) != (adapter.alpha, adapter.rslora):
            yield f"was trained with alpha {config['lora_alpha']} and rslora {config.get('use_rslora', False)}"


def _described_adapters(folder: Path) -> tuple[ResolvedAdapter, ...]:
    saved = None
    with suppress(ShardplanError):  # a folder that peft wrote has no description
        saved = parse_record(folder / OWN_CONFIG, read_text(folder / OWN_CONFIG), SavedAdapter)
    return saved.adapters if saved else ()


def _other_settings(adapter: ResolvedAdapter, folder: Path) -> Iterator[str]:
    """The settings that differ, among those that change what the same weights compute."""
    for old in _described_adapters(folder):
        was, now = old.model_dump(include=_SETTINGS), adapter.model_dump(include=_SETTINGS)
        if type(old) is type(adapter):
            yield from (f"was trained with {key} {was[key]}" for key in was if was[key] != now[key])


def _wanted(adapter: ResolvedAdapter, plan: Plan, stored: _SafetensorsFile) -> Shapes:
    """The tensors that the file must have for this adapter, by their keys in it."""
    planned = {each.name: each.shape for each in plan.layout.parameters}
    if stored.file.name == OWN_WEIGHTS:
        return {name: planned[name] for name in adapter.weights}
    planned |= {alias: planned[tie[0]] for tie in adapter.ties for alias in tie}
    in_peft = list(peft_tensors(adapter))
    # A weight that peft cannot store is wanted under its own name, and so is reported as missing.
    others = set(adapter.weights).difference(each.name for each in in_peft)
    in_peft += [PeftTensor(name, name) for name in adapter.weights if name in others]
    return {each.key: each.stored_shape(planned[each.name]) for each in in_peft}


def _problems(adapter: ResolvedAdapter, plan: Plan, folder: Path) -> Iterator[str]:
    file = adapter_weights_file(folder)
    try:
        stored = _read_header(file)
    except _UNREADABLE:
        yield f"has no readable {file.name}"
        return
    shapes = stored.shapes
    for name, shape in _wanted(adapter, plan, stored).items():
        if shapes.get(name) != shape:
            yield f"has {name} as {shapes[name]}, not {shape}" if name in shapes else f"lacks {name}"
    placed = {key for each in spec_adapters(plan.adapters) for key in _wanted(each, plan, stored)}
    placed |= {each.key for each in saved_rows(folder, shapes.keys())}
    for tie in plan.layout.ties:
        keys = [key for name in tie for key in {name, name.replace(".default.", ".")} if key in shapes]
        if placed.intersection(keys):
            placed.update(keys)
            if len(set(map(stored.bytes_of, keys))) > 1:
                yield f"has separate values for {tie[0]} and {tie[1]}, which are one weight here"
    # peft may also save the frozen weight of a layer that it wraps.
    trained = {name for each in _described_adapters(folder) for name in each.weights}
    unused = (key for key in shapes.keys() - placed if key in trained or not key.endswith("base_layer.weight"))
    yield from (f"also has {key}, which would be lost" for key in sorted(unused))
    yield from _other_settings(adapter, folder)
    if isinstance(adapter, ResolvedLora):
        yield from _other_scale(adapter, folder)


def lost_rows_error(plan: Plan, init_from: str, folder: Path) -> Diagnostic | None:
    """An error if the adapter in `folder`, which the plan calls `init_from`, has token rows that the plan drops."""
    rows = token_rows_in(plan.adapters)
    continued = rows if rows and rows.init_from == init_from else None
    if problem := lost_rows(token_rows_saved_in(folder), continued):
        hint = "repeat the tokenizer section that it was trained with, or list those tokens in tokenizer.train_tokens"
        return codes.BAD_ADAPTER.at("adapter.init_from", f"the adapter in {folder} {problem}", hint)
    return None


def starts_anew(adapter: ResolvedAdapter, folder: Path) -> bool:
    """Whether it is a reward model's own head, and the adapter in `folder` is a language model's."""
    if not (isinstance(adapter, ResolvedMlpHead) and adapter.is_implied):
        return False
    try:
        return _read_header(adapter_weights_file(folder)).shapes.keys().isdisjoint(adapter.weights)
    except _UNREADABLE:
        return False


def init_from_errors(plan: Plan, plan_folder: Path) -> Iterator[Diagnostic]:
    for adapter in spec_adapters(plan.adapters):
        if adapter.init_from is not None:
            # Not through the plan's folder itself, which may not exist yet.
            folder = Path(os.path.normpath(under(plan_folder, adapter.init_from)))
            if starts_anew(adapter, folder):
                continue
            if error := lost_rows_error(plan, adapter.init_from, folder):
                yield error
            elif problem := next(_problems(adapter, plan, folder), None):
                hint = "repeat the adapter section that it was trained with; for peft's, adapter.file can read it"
                yield codes.BAD_ADAPTER.at("adapter.init_from", f"the adapter in {folder} {problem}", hint)
