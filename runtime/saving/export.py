"""Writes a folder that stock transformers or peft loads. No rank ever has the whole model in memory."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel

from shardplan.files.model_files import INDEX_FILE, SINGLE_FILE
from shardplan.files.paths import under
from shardplan.runtime.adapters import scheme_of
from shardplan.runtime.adapters.saved import save_adapters, under_every_name
from shardplan.runtime.adapters.scheme import Tensors
from shardplan.runtime.compat.torch import whole
from shardplan.runtime.compat.transformers import to_disk_layout
from shardplan.runtime.parallel.control import on_first_rank
from shardplan.runtime.saving.atomic_folders import written_whole
from shardplan.runtime.saving.gathering import gather_on_first
from shardplan.runtime.saving.tokenizer import write_companions
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import TORCH_DTYPES, persistent_buffers
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.origins import Extended
from shardplan.schemas.peft_layout import whole_matrices_for_peft
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import EXPORT_FILE_BYTES, PlannedParameter
from shardplan.schemas.saved_adapter import SavedAdapter

_MARKER = ".shardplan-export"
_ADAPTER_BESIDE_MERGED = "adapter"


@dataclass(frozen=True)
class Trained:
    """What an export is made from."""

    module: nn.Module
    """It gives the structure and the buffers. Its weights are not read."""
    plan: Plan
    is_first_rank: bool
    gather: Callable[[PlannedParameter], torch.Tensor | None]
    """A collective. The first rank gets the whole weight, in host memory, and the others None."""


def _layer_of(name: str) -> str:
    """The name up to its first number. Weights that share a tensor on disk share a layer."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""


def _merged(trained: Trained, name: str, weight: torch.Tensor, adapter_weights: Tensors) -> torch.Tensor:
    for adapter in trained.plan.adapters:
        weight = scheme_of(adapter).merged(trained.module, name, weight, adapter_weights)
    return weight


def _layers(trained: Trained, adapter_weights: Tensors) -> Iterator[Tensors]:
    """The model's tensors as they are stored, a layer at a time. All ranks gather, and only the first yields."""
    plan, buffers = trained.plan, persistent_buffers(trained.module)
    base = {name: each for each in plan.layout.parameters if (name := each.origin.base_name)}
    for _, names in itertools.groupby(sorted((*buffers, *base), key=_layer_of), key=_layer_of):
        layer: Tensors = {}
        for name in names:
            if (planned := base.get(name)) is None:
                if trained.is_first_rank:
                    layer[name] = buffers[name].detach().cpu()
            elif (weight := trained.gather(planned)) is not None:
                dtype = TORCH_DTYPES[plan.dtypes.compute if planned.unpacked else planned.compute_dtype]
                layer[name] = _merged(trained, name, weight, adapter_weights).to(dtype)
        if layer:
            yield to_disk_layout(trained.module, layer)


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


def _set_vocab_size(config: dict[str, Any], model: PreTrainedModel) -> None:
    """Writes the model's vocabulary size into the section of `config` that describes its text model."""
    text_config = model.config.get_text_config()
    section = next((config[key] for key in config if getattr(model.config, key, None) is text_config), None) or config
    section["vocab_size"] = text_config.vocab_size


def _is_extended(plan: Plan) -> bool:
    """Whether the plan's vocabulary may be larger than its config's. A random model's origins do not tell."""
    if plan.model.init == "random":
        return plan.tokenizer_request is not None
    return any(isinstance(each.origin, Extended) for each in plan.layout.parameters)


def _write_config(plan: Plan, model: PreTrainedModel, folder: Path) -> None:
    config = json.loads(plan.model.config)
    if _is_extended(plan):
        _set_vocab_size(config, model)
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
        vocab_size=plan.model.vocab_size if _is_extended(plan) else None,
    )


def _require_replaceable(folder: Path) -> None:
    if folder.exists() and not (folder / _MARKER).exists() and (not folder.is_dir() or any(folder.iterdir())):
        message = f"{folder} holds files that are not an earlier export, and would be replaced as a whole"
        raise ShardplanError(codes.OUTPUT_IN_USE.at("output", message, "name a new or empty folder"))


def _gathered(trained: Trained, wanted: dict[str, PlannedParameter]) -> Tensors:
    """A collective. Empty on all ranks but the first."""
    return {name: weight for name, planned in wanted.items() if (weight := trained.gather(planned)) is not None}


def write_export(trained: Trained, folder: Path | str, plan_folder: Path) -> None:
    """A collective."""
    plan, is_first = trained.plan, trained.is_first_rank
    by_name = {each.name: each for each in plan.layout.parameters}
    by_base_name = {each.origin.base_name: each for each in plan.layout.parameters}
    merges = any(adapter.merge for adapter in plan.adapters)
    target = Path(folder).resolve()
    on_first_rank(lambda: _require_replaceable(target))
    with written_whole(target) as partial:
        if is_first:
            (partial / _MARKER).touch()
        weights = _gathered(trained, {name: by_name[name] for adapter in plan.adapters for name in adapter.weights})
        matrices = _gathered(trained, {name: by_base_name[name] for name in whole_matrices_for_peft(plan.adapters)})
        if plan.adapters and is_first:
            adapter_folder = partial / _ADAPTER_BESIDE_MERGED if merges else partial
            adapter_folder.mkdir(exist_ok=True)
            save_adapters(trained.module, _describe_adapter(plan, plan_folder), weights, matrices, adapter_folder)
        if merges or not plan.adapters:
            layers = _layers(trained, under_every_name(plan.adapters, weights) if is_first else {})
            _write_weights(_in_files(layers), partial)
            if is_first and isinstance(trained.module, PreTrainedModel):
                _write_config(plan, trained.module, partial)
        if is_first:
            write_companions(plan, plan_folder, partial)


def export_model(sharded: ShardedModel[Any], folder: Path | str, plan_folder: Path = Path()) -> None:
    """A collective. The model is saved in the precision that it computed in; an adapter, in fp32."""
    ranks = sharded.ranks

    def gather(planned: PlannedParameter) -> torch.Tensor | None:
        parameter = sharded.parameters[planned.name]
        if planned.origin.base_name:
            return gather_on_first(parameter, planned, ranks)
        gathered = whole(parameter, ranks.device)
        return gathered.cpu() if ranks.rank == 0 else None

    write_export(Trained(sharded.module, sharded.plan, ranks.rank == 0, gather), folder, plan_folder)
