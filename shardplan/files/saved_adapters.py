"""Holds the folder that `init_from` names against the plan, without torch."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from shardplan.files.paths import under
from shardplan.files.text import MAX_FILE_BYTES, read_text
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import ResolvedAdapter, ResolvedLora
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


@dataclass(frozen=True)
class _Stored:
    file: Path
    shapes: Shapes
    spans: Mapping[str, tuple[int, int]]

    def bytes_of(self, key: str) -> bytes:
        start, end = self.spans[key]
        with self.file.open("rb") as content:
            content.seek(start)
            return content.read(end - start)


def _read_header(file: Path) -> _Stored:
    with file.open("rb") as content:
        header = json.loads(content.read(min(int.from_bytes(content.read(8), "little"), MAX_FILE_BYTES)))
        data = content.tell()
    tensors = {key.removeprefix(PEFT_PREFIX): entry for key, entry in header.items() if key != "__metadata__"}
    spans = {key: (data + entry["data_offsets"][0], data + entry["data_offsets"][1]) for key, entry in tensors.items()}
    return _Stored(file, {key: tuple(entry["shape"]) for key, entry in tensors.items()}, spans)


def _as_peft_stores(adapter: ResolvedAdapter, shapes: Shapes) -> Shapes:
    if adapter.scheme == "ia3":
        rows = {each: each.repeats * (each.skipped + each.width) for each in adapter.layers}
        return {f"{each.name}.ia3_l": (1, n) if each.side == "inputs" else (n, 1) for each, n in rows.items()}
    stored = {}
    for name, shape in shapes.items():
        stored[name.replace("vector.default.weight", "vector").replace(".default.", ".")] = shape
    if isinstance(adapter, ResolvedLora):
        for layer in adapter.split:
            key = f"{layer.name}.lora_B.weight"
            stored[key] = (stored[key][0], adapter.rank * len(layer.widths))
        for name, prefix in adapter.expert_wrappers():
            (count, rank, inputs), (_, outputs, _) = stored.pop(f"{name}_lora_A"), stored.pop(f"{name}_lora_B")
            stored |= {
                f"{prefix}.lora_A.weight": (count * rank, inputs),
                f"{prefix}.lora_B.weight": (outputs, count * rank),
            }
    return stored


def _other_scale(adapter: ResolvedLora, folder: Path) -> Iterator[str]:
    with suppress(ShardplanError, ValueError, KeyError, TypeError):
        config = json.loads(read_text(folder / PEFT_CONFIG))
        if (config["lora_alpha"], config.get("use_rslora", False)) != (adapter.alpha, adapter.rslora):
            yield f"was trained with alpha {config['lora_alpha']} and rslora {config.get('use_rslora', False)}"


def _other_settings(adapter: ResolvedAdapter, folder: Path) -> Iterator[str]:
    """Those that change what the same weights compute."""
    with suppress(ShardplanError, ValidationError):
        for old in SavedAdapter.model_validate_json(read_text(folder / OWN_CONFIG)).adapters:
            was, now = old.model_dump(include=_SETTINGS), adapter.model_dump(include=_SETTINGS)
            if type(old) is type(adapter):
                yield from (f"was trained with {key} {was[key]}" for key in was if was[key] != now[key])


def _wanted(adapter: ResolvedAdapter, plan: Plan, stored: _Stored) -> Shapes:
    planned = {each.name: each.shape for each in plan.layout.parameters}
    wanted = {name: planned[name] for name in adapter.weights}
    if stored.file.name == OWN_WEIGHTS:
        return wanted
    return _as_peft_stores(adapter, {**wanted, **{name: planned[tie[0]] for tie in adapter.ties for name in tie}})


def _problems(adapter: ResolvedAdapter, plan: Plan, folder: Path) -> Iterator[str]:
    file = folder / (OWN_WEIGHTS if (folder / OWN_WEIGHTS).exists() else PEFT_WEIGHTS)
    try:
        stored = _read_header(file)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        yield f"has no readable {file.name}"
        return
    shapes = stored.shapes
    for name, shape in _wanted(adapter, plan, stored).items():
        if shapes.get(name) != shape:
            yield f"has {name} as {shapes[name]}, not {shape}" if name in shapes else f"lacks {name}"
    placed = {key for each in plan.adapters for key in _wanted(each, plan, stored)}
    for tie in plan.layout.ties:
        keys = [key for name in tie for key in {name, name.replace(".default.", ".")} if key in shapes]
        if placed.intersection(keys):
            placed.update(keys)
            if len(set(map(stored.bytes_of, keys))) > 1:
                yield f"has separate values for {tie[0]} and {tie[1]}, which are one weight here"
    # peft may also save the frozen weight of a layer that it wraps.
    unused = (key for key in shapes.keys() - placed if not key.endswith("base_layer.weight"))
    yield from (f"also has {key}, which would be lost" for key in sorted(unused))
    yield from _other_settings(adapter, folder)
    if isinstance(adapter, ResolvedLora):
        yield from _other_scale(adapter, folder)


def init_from_errors(plan: Plan, plan_folder: Path) -> Iterator[Diagnostic]:
    for adapter in plan.adapters:
        if adapter.init_from is not None:
            # Not through the plan's folder itself, which may not exist yet.
            folder = Path(os.path.normpath(under(plan_folder, adapter.init_from)))
            if problem := next(_problems(adapter, plan, folder), None):
                hint = "repeat the adapter section that it was trained with; for peft's, adapter.file can read it"
                yield codes.BAD_ADAPTER.at("adapter.init_from", f"the adapter in {folder} {problem}", hint)
