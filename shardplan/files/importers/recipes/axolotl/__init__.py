"""Translates an axolotl recipe."""

import math

from shardplan.files.importers.recipes.axolotl.adapters import translate_adapters, translate_rates
from shardplan.files.importers.recipes.axolotl.data import translate_data
from shardplan.files.importers.recipes.axolotl.keys import KEYS, MODEL_CONFIG_KEYS, PLUGINS
from shardplan.files.importers.recipes.objectives import put_ipo, translate_dpo_loss
from shardplan.files.importers.recipes.optimizers import put_lowest_rate, translate_optimizer, translate_schedule
from shardplan.files.importers.recipes.section import LOADING, SPEED, RecipeSection
from shardplan.files.importers.recipes.sharding import translate_sharding
from shardplan.files.importers.recipes.trainer import (
    every,
    put_router_loss,
    shared_degrees,
    translate_batch,
    translate_evaluating,
    translate_keeping,
    translate_length,
    translate_model,
    translate_precision,
    translate_saving,
    warn_of_other_gpus,
)

_OBJECTIVES = {"": "sft", "dpo": "dpo", "ipo": "dpo", "orpo": "orpo", "simpo": "simpo", "kto": "kto"}
_WARMUP_RATIO, _MOST_WARMUP_STEPS = 0.03, 100
_KEPT_CHECKPOINTS = 4
_LOGGING_STEPS = 10


def _model(recipe: RecipeSection) -> None:
    source = recipe.options.get("base_model")
    translate_model(recipe, "base_model", recipe.either_key("revision_of_model", "model_revision"))
    recipe.put("model.init", "reinit_weights", "random" if recipe.flag("reinit_weights") else None)
    if recipe.options.get("base_model_config") not in (None, source):
        recipe.refuse("base_model_config", "shardplan reads the config that is stored with the weights")
    key = recipe.either_key("type_of_model", "model_type")
    if "Classification" in str(recipe.options.get(key)) and recipe.draft.objective != "reward":
        recipe.refuse(key, "a recipe's classifier is trained only as a reward model", "set reward_model")
    recipe.leave_out(key, LOADING)
    # A quantised checkpoint is dequantised as it is loaded.
    if recipe.options.get("model_quantization_config") not in (None, "Mxfp4Config", "FineGrainedFP8Config"):
        recipe.refuse("model_quantization_config", "shardplan quantises only with adapter: qlora")
    for key in ("model_quantization_config", "model_quantization_config_kwargs"):
        recipe.leave_out(key, LOADING)


def _plugins(recipe: RecipeSection) -> None:
    for index, name in enumerate(recipe.names("plugins")):
        package = name.removeprefix("axolotl.integrations.").split(".")[0]
        if package in PLUGINS:
            recipe.draft.left_out.setdefault(PLUGINS[package], []).append((f"plugins.{index}", name.split(".")[-1]))
        else:
            recipe.refuse(f"plugins.{index}", f"shardplan has nothing like the plugin {name.split('.')[-1][:80]}")


def _beta(recipe: RecipeSection) -> None:
    trl = recipe.section("trl")
    for key in list(trl.options):
        if key != "beta":
            trl.leave_out(key, "they are settings of online reinforcement learning")
    if "beta" in trl.written:
        trl.copy("objective.beta", "beta")
    else:
        recipe.copy("objective.beta", recipe.either_key("rl_beta", "dpo_beta", "orpo_alpha"), 0.1)


def _objective(recipe: RecipeSection) -> None:
    is_ipo = recipe.options.get("rl") == "ipo"
    name = recipe.choice("rl", _OBJECTIVES, "", "objectives")
    if name != "sft":
        recipe.put("objective.name", "rl", name)
        _beta(recipe)
    elif recipe.flag("reward_model"):
        recipe.put("objective.name", "reward_model", "reward")
        recipe.copy("objective.center_weight", "center_rewards_coefficient")
        if recipe.take("num_labels") not in (None, 1):
            recipe.refuse("num_labels", "a reward model has one output")
    if is_ipo:
        put_ipo(recipe, "rl")
    elif name == "dpo":
        translate_dpo_loss(recipe, "dpo_loss_type", "dpo_loss_weights", "dpo_label_smoothing")
    elif name == "kto":
        recipe.copy("objective.desirable_weight", "kto_desirable_weight")
        recipe.copy("objective.undesirable_weight", "kto_undesirable_weight")
    elif name == "simpo":
        recipe.copy("objective.gamma", "simpo_gamma")
        if recipe.number("cpo_alpha") != 0:
            recipe.refuse(
                "cpo_alpha", "shardplan's SimPO has no supervised term, which is on by default", "set it to 0"
            )


def _precision(recipe: RecipeSection) -> None:
    is_fp16 = recipe.flag("fp16") | recipe.flag("float16")
    if recipe.options.get("bf16") in (None, "auto", "full"):
        is_bf16 = recipe.take("bf16") == "full" or not (is_fp16 or recipe.draft.cluster.device == "cpu")
    else:
        is_bf16 = recipe.flag("bf16")
    translate_precision(recipe, "bf16", recipe.flag("bfloat16") or is_bf16, is_fp16)
    recipe.put("precision", "fp8", "fp8" if recipe.flag("fp8") else None)


def _muon(recipe: RecipeSection) -> None:
    """axolotl has one implementation for a single GPU, and another for several."""
    is_distributed = recipe.draft.cluster.devices > 1
    comment = f"axolotl's Muon for {'several GPUs' if is_distributed else 'one GPU'}"
    if not recipe.draft.has("train.optimizer.betas"):
        recipe.put("train.optimizer.betas", "optimizer", [0.9 if is_distributed else 0.95, 0.95], comment)
    if is_distributed:
        recipe.put("train.optimizer.scaling", "optimizer", "spectral", comment)
        recipe.put("train.optimizer.nesterov", "optimizer", False, comment)
        how = "Muon's iteration has torch's coefficients, which give slightly smaller updates"
        recipe.differs("optimizer", how, "compare the loss of the first steps")


def _optimizer(recipe: RecipeSection) -> None:
    if recipe.draft.has("train.optimizer.groups"):
        recipe.leave_out("weight_decay", "axolotl's LoRA+ has no weight decay")
    translate_optimizer(recipe, "optimizer", None)
    is_muon = recipe.draft.get("train.optimizer.name") == "muon"
    if is_muon:
        _muon(recipe)
    translate_rates(recipe, is_muon and recipe.draft.has("train.optimizer.weight_decay"))


def _schedule(recipe: RecipeSection) -> None:
    if "warmup_steps" in recipe.written:
        recipe.leave_out("warmup_ratio", "warmup_steps comes first")
    if recipe.options.get("warmup_steps") == 1:  # which transformers would read as the whole run
        recipe.options["warmup_steps"] = 2
    is_cosine = recipe.options.get("lr_scheduler") in (None, "cosine")
    if translate_schedule(recipe, "lr_scheduler", "cosine"):
        recipe.put("train.schedule.warmup_ratio", "warmup_ratio", _WARMUP_RATIO)
        recipe.put("train.schedule.max_warmup_steps", "warmup_ratio", _MOST_WARMUP_STEPS)
    if is_cosine:
        put_lowest_rate(recipe, "cosine_min_lr_ratio")


def _stated_gpus(recipe: RecipeSection, sharing: int) -> None:
    if recipe.options.get("use_ray"):
        warn_of_other_gpus(recipe, "ray_num_workers", recipe.count("ray_num_workers"))
    degrees = {
        key: recipe.count_if_on(key) or 1 for key in ("dp_shard_size", "dp_replicate_size", "expert_parallel_size")
    }
    stated = sharing * math.prod(degrees.values())
    # With fewer, axolotl shards over the GPUs that remain.
    if stated > max(recipe.draft.cluster.devices, sharing):
        warn_of_other_gpus(recipe, max(degrees, key=degrees.__getitem__), stated)
    for key in degrees:
        recipe.leave_out(key, SPEED)


def _batch(recipe: RecipeSection, packs: bool) -> None:
    micro_batch = recipe.count("micro_batch_size") or 1
    recipe.leave_out("batch_size", "axolotl takes the batch from micro_batch_size and gradient_accumulation_steps")
    context_key = recipe.either_key("context_parallel_size", "sequence_parallel_degree")
    degrees = shared_degrees(recipe, "tensor_parallel_size", context_key)
    _stated_gpus(recipe, math.prod(degrees.values()))
    at_once = translate_batch(recipe, "micro_batch_size", micro_batch, degrees | translate_sharding(recipe), packs)

    config = recipe.section(recipe.either_key("overrides_of_model_config", "model_config"))
    if config.flag("output_router_logits"):
        put_router_loss(config, "output_router_logits", config.number("router_aux_loss_coef"), at_once)
    for key in config.options.keys() - MODEL_CONFIG_KEYS.keys:
        config.take(key)
        config.refuse(key, "shardplan does not override a model's config", "change it in a copy of the model's folder")
    config.finish(MODEL_CONFIG_KEYS)


def _per_epoch(recipe: RecipeSection, ours: str, key: str, epochs: object) -> bool:
    """axolotl turns it into a share of the run, even if `max_steps` sets the length."""
    times = recipe.count_if_on(key)
    if times and recipe.draft.has("train.steps"):
        recipe.put(ours, key, every(recipe, 1 / max(times * (epochs if isinstance(epochs, int | float) else 1), 1.001)))
    elif times:
        recipe.put(ours, key, "epoch" if times == 1 else {"per_epoch": times})
    return bool(times)


def _saving_and_evaluating(recipe: RecipeSection, epochs: object) -> None:
    if not _per_epoch(recipe, "train.checkpoint_every", "saves_per_epoch", epochs):
        translate_saving(recipe, "steps" if "save_steps" in recipe.written else "epoch")
    if recipe.draft.has("data.eval") and not _per_epoch(recipe, "train.eval_every", "evals_per_epoch", epochs):
        translate_evaluating(recipe, "steps" if "eval_steps" in recipe.written else "no", _LOGGING_STEPS)
    if recipe.options.get("early_stopping_patience"):
        recipe.options["load_best_model_at_end"] = True
    translate_keeping(recipe, _KEPT_CHECKPOINTS, "early_stopping_patience")
    recipe.copy("output", "output_dir", "model-out")


def translate(recipe: RecipeSection) -> None:
    _objective(recipe)
    if any(each.path == "rl" for each in recipe.draft.errors):  # what the other keys mean depends on it
        return
    _model(recipe)
    _plugins(recipe)
    _precision(recipe)
    packs = translate_data(recipe)
    translate_adapters(recipe)
    epochs = recipe.options.get("num_epochs")
    translate_length(recipe, "num_epochs", 1)
    _optimizer(recipe)
    _schedule(recipe)
    _batch(recipe, packs)
    _saving_and_evaluating(recipe, epochs)
    recipe.finish(KEYS)
