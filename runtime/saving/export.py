"""Writes a folder that stock transformers or peft loads. No rank ever has the whole model in memory."""

import itertools
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

from shardplan.files.model_files import INDEX_FILE, SINGLE_FILE, companion_files
from shardplan.files.paths import under
from shardplan.runtime.adapters import scheme_of
from shardplan.runtime.adapters.saved import save_adapters, under_every_name
from shardplan.runtime.adapters.scheme import Tensors
from shardplan.runtime.compat.torch import whole
from shardplan.runtime.compat.transformers import to_disk_layout
from shardplan.runtime.parallel.control import on_first_rank
from shardplan.runtime.saving.atomic_folders import written_whole
from shardplan.runtime.saving.gathering import gather_on_first
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import TORCH_DTYPES, persistent_buffers
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import EXPORT_FILE_BYTES
from shardplan.schemas.saved_adapter import SavedAdapter

_MARKER = ".shardplan-export"
_ADAPTER_BESIDE_MERGED = "adapter"


def _layer_of(name: str) -> str:
    """The name up to its first number. Weights that share a tensor on disk share a layer."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""


def _merged(sharded: ShardedModel, name: str, weight: torch.Tensor, adapter_weights: Tensors) -> torch.Tensor:
    for adapter in sharded.plan.adapters:
        weight = scheme_of(adapter).merged(sharded.module, name, weight, adapter_weights)
    return weight


def _layers(sharded: ShardedModel, adapter_weights: Tensors) -> Iterator[Tensors]:
    """The model's tensors as they are stored, a layer at a time. All ranks gather, and only the first yields."""
    plan, buffers = sharded.plan, persistent_buffers(sharded.module)
    base = {name: each for each in plan.layout.parameters if (name := each.origin.base_name)}
    for _, names in itertools.groupby(sorted((*buffers, *base), key=_layer_of), key=_layer_of):
        layer: Tensors = {}
        for name in names:
            if (planned := base.get(name)) is None:
                if sharded.ranks.rank == 0:
                    layer[name] = buffers[name].detach().cpu()
            elif (weight := gather_on_first(sharded.parameters[planned.name], planned, sharded.ranks)) is not None:
                dtype = TORCH_DTYPES[plan.dtypes.compute if planned.unpacked else planned.compute_dtype]
                layer[name] = _merged(sharded, name, weight, adapter_weights).to(dtype)
        if layer:
            yield to_disk_layout(sharded.module, layer)


def _in_files(layers: Iterable[Tensors]) -> Iterator[Tensors]:
    pending: Tensors = {}
    for layer in layers:
        # Copied, because safetensors refuses views of one storage, as the experts of a fused tensor are.
        pending |= {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in layer.items()}
        if sum(tensor.nbytes for tensor in pending.values()) >= EXPORT_FILE_BYTES:
            yield pending
            pending = {}
    if pending:
        yield pending


def _write_weights(files: Iterable[Tensors], folder: Path) -> None:
    keys: list[list[str]] = []
    size = 0
    for tensors in files:
        save_file(tensors, folder / str(len(keys)), metadata={"format": "pt"})
        keys.append(list(tensors))
        size += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
    names = [f"model-{index + 1:05}-of-{len(keys):05}.safetensors" for index in range(len(keys))]
    for index, name in enumerate(names):
        (folder / str(index)).rename(folder / (name if len(names) > 1 else SINGLE_FILE))
    if len(names) > 1:
        weight_map = {key: name for name, file_keys in zip(names, keys, strict=True) for key in file_keys}
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))


def _write_config(plan: Plan, folder: Path) -> None:
    config = json.loads(plan.model.config)
    dtype = str(TORCH_DTYPES[plan.dtypes.compute]).removeprefix("torch.")
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        section.pop("quantization_config", None)
        for key in {"dtype", "torch_dtype"} & section.keys():
            section[key] = dtype
    config["dtype"] = dtype
    config["architectures"] = [plan.model.architecture]
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _describe_adapter(plan: Plan, plan_folder: Path) -> SavedAdapter:
    source = plan.model.source
    if isinstance(source, FolderSource):
        source = FolderSource(**source.fields_except("path"), path=str(under(plan_folder, source.path).resolve()))
    return SavedAdapter(
        source=source,
        architecture=plan.model.architecture,
        remote_code=plan.model.remote_code,
        own_module=plan.model.own_module,
        precision=plan.dtypes.compute,
        adapters=plan.adapters,
    )


def _require_replaceable(folder: Path) -> None:
    if folder.exists() and not (folder / _MARKER).exists() and (not folder.is_dir() or any(folder.iterdir())):
        message = f"{folder} holds files that are not an earlier export, and would be replaced as a whole"
        raise ShardplanError(codes.OUTPUT_IN_USE.at("output", message, "name a new or empty folder"))


def export_model(sharded: ShardedModel[Any], folder: Path | str, plan_folder: Path = Path()) -> None:
    """A collective. The model is saved in the precision that it computed in; an adapter, in fp32."""
    plan, is_first = sharded.plan, sharded.ranks.rank == 0
    merges = any(adapter.merge for adapter in plan.adapters)
    target = Path(folder).resolve()
    on_first_rank(lambda: _require_replaceable(target))
    with written_whole(target) as partial:
        if is_first:
            (partial / _MARKER).touch()
        weights: Tensors = {}
        for name in (name for adapter in plan.adapters for name in adapter.weights):
            gathered = whole(sharded.parameters[name], sharded.ranks.device)
            if is_first:
                weights[name] = gathered.cpu()
        if plan.adapters and is_first:
            adapter_folder = partial / _ADAPTER_BESIDE_MERGED if merges else partial
            adapter_folder.mkdir(exist_ok=True)
            save_adapters(sharded.module, _describe_adapter(plan, plan_folder), weights, adapter_folder)
        if merges or not plan.adapters:
            layers = _layers(sharded, under_every_name(plan.adapters, weights) if is_first else {})
            _write_weights(_in_files(layers), partial)
            if is_first and isinstance(sharded.module, PreTrainedModel):
                _write_config(plan, partial)
        if is_first:
            for file in companion_files(plan, plan_folder):
                shutil.copyfile(file, partial / file.name)
