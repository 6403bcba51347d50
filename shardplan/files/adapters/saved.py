"""Holds the folder that `init_from` names against the plan, from the header of its weight file alone."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from shardplan.files.text import MAX_FILE_BYTES, read_text
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan import Plan
from shardplan.schemas.resolved_adapters import ResolvedAdapter, ResolvedLora
from shardplan.schemas.saved_adapter import OWN_WEIGHTS, PEFT_CONFIG, PEFT_PREFIX, PEFT_WEIGHTS

Shapes = Mapping[str, tuple[int, ...]]

_KEYS_OF_LORA = re.compile(r"\.lora_[AB]\.(weight|bias)$|\.lora_magnitude_vector$")


def _shapes_in(file: Path) -> Shapes:
    with file.open("rb") as content:
        header = json.loads(content.read(min(int.from_bytes(content.read(8), "little"), MAX_FILE_BYTES)))
    tensors = {key: entry for key, entry in header.items() if key != "__metadata__"}
    return {key.removeprefix(PEFT_PREFIX): tuple(entry["shape"]) for key, entry in tensors.items()}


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


def _problems(adapter: ResolvedAdapter, plan: Plan, folder: Path) -> Iterator[str]:
    file = folder / (OWN_WEIGHTS if (folder / OWN_WEIGHTS).exists() else PEFT_WEIGHTS)
    try:
        stored = _shapes_in(file)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        yield f"has no readable {file.name}"
        return
    planned = {each.name: each.shape for each in plan.layout.parameters}
    wanted: Shapes = {name: planned[name] for name in adapter.weights}
    if file.name == PEFT_WEIGHTS:
        wanted = _as_peft_stores(adapter, {**wanted, **{name: planned[tie[0]] for tie in adapter.ties for name in tie}})
    for name, shape in wanted.items():
        if stored.get(name) != shape:
            yield f"has {name} as {stored[name]}, not {shape}" if name in stored else f"lacks {name}"
    if isinstance(adapter, ResolvedLora):
        unused = (key for key in stored.keys() - wanted.keys() if _KEYS_OF_LORA.search(key))
        yield from (f"also has {parent_of(key)}, which would be lost" for key in sorted(unused))
        yield from _other_scale(adapter, folder)


def init_from_errors(plan: Plan, plan_folder: Path) -> Iterator[Diagnostic]:
    for adapter in plan.adapters:
        if adapter.init_from is not None:
            # Not through the plan's folder itself, which may not exist yet.
            folder = Path(os.path.normpath(plan_folder / Path(adapter.init_from).expanduser()))
            if problem := next(_problems(adapter, plan, folder), None):
                hint = "give it the settings that it was trained with; adapter.file can read them from its folder"
                yield codes.BAD_ADAPTER.at("adapter.init_from", f"the adapter in {folder} {problem}", hint)
