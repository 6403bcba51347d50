"""Translates a LLaMA-Factory recipe."""

import posixpath

from shardplan.compiler.adapters.targets import LINEAR_MODULES
from shardplan.files.importers.recipes.llamafactory.data import translate_data
from shardplan.files.importers.recipes.llamafactory.keys import KEYS
from shardplan.files.importers.recipes.lora import LoraEntries, put_adapters, selective, translate_lora_plus
from shardplan.files.importers.recipes.objectives import has_no_dropout, put_ipo
from shardplan.files.importers.recipes.section import RecipeSection
from shardplan.files.importers.recipes.trainer import (
    put_router_loss,
    shared_degrees,
    translate_keeping,
    translate_model,
    translate_precision,
    translate_trainer,
    warn_of_other_gpus,
)
from shardplan.files.importers.recipes.trainer_keys import TRAINER_KEYS

_STAGES = {"sft": "sft", "pt": "pt", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
_METHODS = {name: name for name in ("lora", "freeze", "full")}
_BITS = {"0": 0, "4": 4, "8": 8}
_MOST_LAYERS = 1024
_DEGREES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")


def _pair_objective(recipe: RecipeSection) -> None:
    loss = recipe.choice("pref_loss", _LOSSES, "sigmoid", "preference losses")
    recipe.put("objective.name", "stage" if loss == "dpo" else "pref_loss", "dpo" if loss == "ipo" else loss)
    recipe.copy("objective.beta", "pref_beta", 0.1)
    if loss == "ipo":
        put_ipo(recipe, "pref_loss")
    elif loss == "dpo":
        recipe.put(
            "objective.label_smoothing",
            "dpo_label_smoothing",
            recipe.number("dpo_label_smoothing") or None,
            is_copy=True,
        )
    elif loss == "simpo":
        recipe.copy("objective.gamma", "simpo_gamma", 0.5)


def _objective(recipe: RecipeSection, stage: str) -> None:
    if stage == "dpo":
        _pair_objective(recipe)
    elif stage in ("kto", "reward"):
        recipe.put("objective.name", "stage", stage)
    if stage == "kto":
        recipe.copy("objective.beta", "pref_beta", 0.1)
        recipe.copy("objective.desirable_weight", "kto_chosen_weight")
        recipe.copy("objective.undesirable_weight", "kto_rejected_weight")
    if stage in ("dpo", "kto") and (weight := recipe.number("pref_ftx")):
        if recipe.draft.objective == "dpo":
            recipe.put("objective.sft_weight", "pref_ftx", weight, is_copy=True)
        else:
            recipe.refuse("pref_ftx", "shardplan adds a supervised term only to DPO")


def _start_from_adapter(recipe: RecipeSection, lora: LoraEntries) -> None:
    key = "adapter_name_or_path"
    if not (folders := recipe.names(key, ",")):
        return
    merge_first = "merge it into the model first, and name the result as model_name_or_path"
    if len(folders) > 1 or recipe.flag("create_new_adapter"):
        recipe.refuse(key, "shardplan cannot merge an adapter as it loads the model", merge_first)
    elif recipe.draft.objective in ("dpo", "kto"):
        recipe.refuse(key, "the reference would have this adapter, and LLaMA-Factory's does not", merge_first)
    else:
        lora.start_from(key, posixpath.join(folders[0], *recipe.names("adapter_folder")))


def _lora(recipe: RecipeSection) -> None:
    lora, rank = LoraEntries(recipe), recipe.count("lora_rank") or 8
    if bits := recipe.choice("quantization_bit", _BITS, "0", "widths"):
        lora.quantize("quantization_bit", bits)
    lora.give("rank", "lora_rank", rank)
    lora.give("alpha", "lora_alpha", recipe.take("lora_alpha") or 2 * rank)
    lora.dropout("lora_dropout", 0, has_no_dropout(recipe.draft.objective))
    targets = recipe.names("lora_target", ",")
    lora.give("targets", "lora_target", [LINEAR_MODULES] if targets in ([], ["all"]) else targets)
    lora.switch_on({"use_dora": "dora", "use_rslora": "rslora"})
    if whole := recipe.names("additional_target", ","):
        lora.also_train("additional_target", whole)
    elif recipe.flag("resize_vocab") or recipe.draft.has("tokenizer.add_tokens"):
        lora.also_train("resize_vocab", ["embedding", "head"])
    _start_from_adapter(recipe, lora)
    lora.put("finetuning_type")
    translate_lora_plus(recipe)


def _freeze(recipe: RecipeSection) -> None:
    """A positive count takes the last blocks, and a negative one the first."""
    count = recipe.integer("freeze_trainable_layers") or 2
    if abs(count) > _MOST_LAYERS:
        recipe.invalid("freeze_trainable_layers", f"is past the limit of {_MOST_LAYERS}")
        return
    modules = recipe.names("freeze_trainable_modules", ",") or ["all"]
    blocks = selective(recipe, "freeze_trainable_modules", ["re:.*"] if "all" in modules else modules)
    recipe.give(blocks, "layers", "freeze_trainable_layers", list(range(-count, 0) if count > 0 else range(-count)))
    blocks.places["scheme"] = "finetuning_type"
    extra = recipe.names("freeze_extra_modules", ",")
    put_adapters(
        recipe, "finetuning_type", [blocks, *([selective(recipe, "freeze_extra_modules", extra)] if extra else [])]
    )


def _adapters(recipe: RecipeSection) -> None:
    method = recipe.choice("finetuning_type", _METHODS, "lora", "methods")
    if method == "lora":
        _lora(recipe)
        return
    for key in ("quantization_bit", "adapter_name_or_path"):
        if recipe.take(key):
            recipe.invalid(key, "needs finetuning_type: lora", "remove it")
    if method == "freeze":
        _freeze(recipe)


def translate(recipe: RecipeSection) -> None:
    if not recipe.flag("do_train"):
        recipe.invalid("do_train", "is not true, so the recipe trains nothing", "only training recipes can be imported")
        return
    translate_model(recipe, "model_name_or_path", "model_revision")
    recipe.put("model.init", "train_from_scratch", "random" if recipe.flag("train_from_scratch") else None)
    stage = recipe.choice("stage", _STAGES, "sft", "stages")
    _objective(recipe, stage)
    is_pure = recipe.flag("pure_bf16")
    translate_precision(recipe, "pure_bf16" if is_pure else "bf16", recipe.flag("bf16") or is_pure, recipe.flag("fp16"))
    recipe.put("precision", "fp8", "fp8" if recipe.flag("fp8") else None)
    keys = [key for key in ("add_tokens", "add_special_tokens", "new_special_tokens") if key in recipe.written]
    if tokens := [token for key in keys for token in recipe.names(key, ",")]:
        recipe.put("tokenizer.add_tokens", keys[0], tokens, is_copy=True)
    packs = translate_data(recipe, is_text=stage == "pt")
    _adapters(recipe)

    warn_of_other_gpus(recipe, "ray_num_workers", recipe.count("ray_num_workers"))
    at_once = translate_trainer(recipe, 5e-5, 500, packs, shared_degrees(recipe, *_DEGREES))
    recipe.put("train.optimizer.name", "use_muon", "muon" if recipe.flag("use_muon") else None)
    recipe.put("train.optimizer.master_weights", "pure_bf16", False if is_pure else None)
    if coefficient := recipe.number("moe_aux_loss_coef"):
        put_router_loss(recipe, "moe_aux_loss_coef", coefficient, at_once)
    translate_keeping(recipe, None, "early_stopping_steps")
    recipe.finish(KEYS, TRAINER_KEYS)
