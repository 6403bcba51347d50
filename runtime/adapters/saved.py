"""Writes and reads an adapter's folder: peft's files where they are exact, and ours for whatever they cannot store."""

from collections.abc import Sequence
from pathlib import Path

from peft import PeftConfig, PromptTuningConfig
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardplan.files.formats import to_json
from shardplan.files.saved_adapters import adapter_weights_file
from shardplan.runtime.adapters import scheme_of
from shardplan.runtime.adapters.mlp_head import SCORE
from shardplan.runtime.adapters.peft_tensors import from_peft_tensors
from shardplan.runtime.adapters.scheme import PeftForm, Tensors, Weights, bad_adapter, save_tensors
from shardplan.runtime.adapters.selective_peft import with_base_weights
from shardplan.runtime.adapters.token_rows_peft import with_token_rows
from shardplan.schemas.graph.sources import HubSource
from shardplan.schemas.plan.adapters import ResolvedAdapter, ResolvedSelective, spec_adapters, token_rows_in
from shardplan.schemas.saved_adapter import OWN_CONFIG, OWN_WEIGHTS, PEFT_PREFIX, PEFT_WEIGHTS, SavedAdapter


def under_every_name(adapters: Sequence[ResolvedAdapter], weights: Weights) -> Tensors:
    """Adds each tied weight under its other names."""
    named = dict(weights)
    for adapter in adapters:
        for tie in adapter.ties:
            named |= dict.fromkeys(tie, weights[tie[0]])
    return named


def _peft_form(model: nn.Module, adapters: Sequence[ResolvedAdapter], weights: Weights) -> PeftForm | None:
    """None unless the adapters fit one peft folder: one method, and with LoRA or IA3 also a scoring head."""
    forms = [form for adapter in adapters if (form := scheme_of(adapter).to_peft(model, weights))]
    configs = [form.config for form in forms if form.config]
    has_head = len(forms) > len(configs)
    if len(forms) < len(adapters) or len(configs) != 1:
        return None
    (config,) = configs
    if has_head and isinstance(config, PromptTuningConfig):
        return None
    config.task_type = "SEQ_CLS" if has_head else scheme_of(adapters[0]).task_type
    config.inference_mode = True
    if has_head:
        vars(config)["modules_to_save"] = [SCORE]
    return PeftForm(config, {name: tensor for form in forms for name, tensor in form.tensors.items()})


def _whole_peft_form(model: nn.Module, saved: SavedAdapter, weights: Weights, matrices: Weights) -> PeftForm | None:
    """With the token rows and the model's own trained weights, which peft stores only beside a method."""
    methods = [each for each in spec_adapters(saved.adapters) if not isinstance(each, ResolvedSelective)]
    form = _peft_form(model, methods, under_every_name(saved.adapters, weights))
    if form and (rows := token_rows_in(saved.adapters)):
        form = with_token_rows(form, rows, weights, matrices)
    if form and any(isinstance(each, ResolvedSelective) for each in saved.adapters):
        return with_base_weights(form, model, saved.adapters, weights)
    return form


def _sort_sets(config: PeftConfig) -> None:
    """peft would write them in an order that differs from one process to the next."""
    vars(config).update({key: sorted(value) for key, value in vars(config).items() if isinstance(value, set)})


def _name_the_class(config: PeftConfig, model: nn.Module, architecture: str) -> None:
    """Given only the task, peft would build a vision-language model's text half, whose modules have other names."""
    assert isinstance(model, PreTrainedModel)
    if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type) != architecture:
        config.task_type = None
        config.auto_mapping = {"base_model_class": architecture, "parent_library": "transformers"}


def save_adapters(model: nn.Module, saved: SavedAdapter, weights: Weights, matrices: Weights, folder: Path) -> None:
    """`matrices` are the base weights that `whole_matrices_for_peft` names."""
    (folder / OWN_CONFIG).write_text(to_json(saved), encoding="utf-8")
    recoverable: set[str] = set()
    if form := _whole_peft_form(model, saved, weights, matrices):
        assert form.config is not None
        form.config.base_model_name_or_path = saved.base_model
        form.config.revision = saved.source.revision if isinstance(saved.source, HubSource) else None
        if saved.own_module:  # peft then wraps it without assuming a task
            form.config.task_type = None
        elif form.config.task_type == "CAUSAL_LM" and not (saved.remote_code or form.config.is_prompt_learning):
            _name_the_class(form.config, model, saved.architecture)
        _sort_sets(form.config)
        form.config.save_pretrained(str(folder))
        prefix = "" if isinstance(form.config, PromptTuningConfig) else PEFT_PREFIX
        save_tensors({prefix + name: tensor for name, tensor in form.tensors.items()}, folder / PEFT_WEIGHTS)
        for adapter in saved.adapters:
            scheme_of(adapter).save_beside_peft(form, folder)
            recoverable.update(from_peft_tensors(adapter, form.tensors))
    if weights.keys() - recoverable:
        save_tensors(weights, folder / OWN_WEIGHTS)


def read_tensors(file: Path) -> Tensors:
    """In fp32, and without peft's prefix."""
    try:
        return {name.removeprefix(PEFT_PREFIX): tensor.float() for name, tensor in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise bad_adapter(f"cannot read {file}: {error}", "name the folder of a saved adapter") from None


def read_adapter_weights(folder: Path, adapter: ResolvedAdapter) -> Tensors:
    file = adapter_weights_file(folder)
    stored = read_tensors(file)
    found = stored if file.name == OWN_WEIGHTS else from_peft_tensors(adapter, stored)
    if missing := [name for name in adapter.weights if name not in found]:
        raise bad_adapter(f"{file} has nothing that suits {len(missing)} of the adapter's weights, first {missing[0]}")
    for first, *aliases in adapter.ties:
        for alias in aliases:
            if alias in found and not found[alias].equal(found[first]):
                raise bad_adapter(f"this adapter shares {first} with {alias}, and {file} has different values for them")
    return {name: found[name] for name in adapter.weights}
