"""A recipe's DeepSpeed and FSDP settings. Only offloading and the maths are kept, and not the layout."""

from collections.abc import Mapping

from shardplan.files.importers.recipes.files import section_or_file
from shardplan.files.importers.recipes.section import SPEED, KeyTable, RecipeSection

_FSDP_KEYS = """
    version activation_checkpointing sync_module_states cpu_ram_efficient_loading cpu_offload_pin_memory
    use_orig_params state_dict_type final_state_dict_type auto_wrap_policy transformer_layer_cls_to_wrap
    min_num_params reshard_after_forward mixed_precision_policy sharding_strategy backward_prefetch
    backward_prefetch_policy forward_prefetch limit_all_gathers xla xla_fsdp_v2 xla_fsdp_settings xla_fsdp_grad_ckpt"""
_FSDP = KeyTable(left_out={SPEED: " ".join(f"{key} fsdp_{key}" for key in _FSDP_KEYS.split())})
_FSDP_OFFLOAD_KEYS = ("offload_params", "fsdp_offload_params", "cpu_offload")
_DEEPSPEED = KeyTable(
    translated="gradient_clipping zero_optimization optimizer scheduler tensor_parallel sequence_parallel_size",
    left_out={
        SPEED: """
            _comment fp16 bf16 bfloat16 amp data_types communication_data_type compile activation_checkpointing aio
            zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients gradient_predivide_factor
            sparse_gradients steps_per_print wall_clock_breakdown dump_state memory_breakdown comms_config
            comms_logger monitor_config flops_profiler tensorboard wandb csv_monitor checkpoint"""
    },
    refused={
        "curriculum": "curriculum_learning data_efficiency",
        "compression in training": "compression_training quantize_training",
        "layer drop": "progressive_layer_drop",
        "sparse attention": "sparse_attention",
    },
)
# transformers refuses a value here that differs from the recipe's own.
_REPEATED = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_ADAMW = KeyTable(fixed={"type": ("AdamW", "adamw")})
_ADAMW_OPTIONS = KeyTable(
    left_out={SPEED: "torch_adam"}, translated="lr betas eps weight_decay", fixed={"adam_w_mode": (True,)}
)
_ADAMW_VALUES: Mapping[str, tuple[str, object]] = {
    "lr": ("train.optimizer.lr", 0),
    "betas": ("train.optimizer.betas", [0.9, 0.999]),
    "eps": ("train.optimizer.eps", 1e-8),
    "weight_decay": ("train.optimizer.weight_decay", 0),
}
_SCHEDULE_VALUES = {"warmup_max_lr": ("train.optimizer.lr", 0), "warmup_num_steps": ("train.schedule.warmup_steps", 0)}
_SCHEDULES = {"WarmupDecayLR": "linear", "WarmupLR": "constant"}
_SCHEDULE_OPTIONS = KeyTable(
    translated="warmup_max_lr warmup_num_steps total_num_steps", fixed={"warmup_min_lr": (0, "auto")}
)


def _fsdp(recipe: RecipeSection) -> None:
    if "offload" in str(recipe.options.get("fsdp")):
        recipe.put("sharding.cpu_offload", "fsdp", True)
    recipe.leave_out("fsdp", SPEED)
    if (fsdp := section_or_file(recipe, "fsdp_config")) is None:
        return
    for key in _FSDP_OFFLOAD_KEYS:
        fsdp.put("sharding.cpu_offload", key, fsdp.flag(key) or None, is_copy=True)
    fsdp.finish(_FSDP)


def _require_the_recipes(section: RecipeSection, keys: Mapping[str, tuple[str, object]]) -> None:
    """transformers refuses a value that differs from the recipe's. `keys` has our key and default for each."""
    for key, (ours, default) in keys.items():
        value, own = section.take(key), section.draft.get(ours) or default
        if value not in (None, "auto", own):
            section.invalid(key, f"is {str(value)[:40]}, and the recipe has {own}", 'set it to "auto"')


def _deepspeed_optimizer(optimizer: RecipeSection) -> None:
    """Its type takes the place of the recipe's."""
    options = optimizer.section("params")
    optimizer.put("train.optimizer.name", "type", "adamw")
    _require_the_recipes(options, _ADAMW_VALUES)
    options.finish(_ADAMW_OPTIONS)
    optimizer.finish(_ADAMW)


def _deepspeed_schedule(scheduler: RecipeSection) -> None:
    """It takes the place of the recipe's, and has the recipe's warm-up."""
    name = scheduler.choice("type", _SCHEDULES, "WarmupLR", "schedules")
    scheduler.put("train.schedule.name", "type", name)
    for key in ("min_lr", "decay_steps"):
        scheduler.draft.settings.pop(f"train.schedule.{key}", None)
    options = scheduler.section("params")
    if options.take("warmup_type") != "linear":
        options.differs("warmup_type", "the warm-up is linear, and not logarithmic", "set it to linear")
    _require_the_recipes(options, _SCHEDULE_VALUES)
    options.finish(_SCHEDULE_OPTIONS)
    scheduler.finish()


def _deepspeed(config: RecipeSection) -> dict[str, int]:
    zero = config.section("zero_optimization")
    for key in ("offload_optimizer", "offload_param"):
        if isinstance(offload := zero.options.get(key), dict) and offload.get("device") in ("cpu", "nvme"):
            zero.put("sharding.cpu_offload", key, True)
    config.leave_out("zero_optimization", SPEED)
    if "gradient_clipping" not in config.written:
        config.put("train.clip.max_norm", "gradient_clipping", 0, "DeepSpeed does not clip without gradient_clipping")
        how = "without it, max_grad_norm is ignored and nothing is clipped, though newer DeepSpeed clips at 1"
        config.differs("gradient_clipping", how, 'add it to that file as "auto"')
    elif (norm := config.take("gradient_clipping")) != "auto":
        config.put("train.clip.max_norm", "gradient_clipping", norm)
    for key in _REPEATED:
        config.take(key)
    if "optimizer" in config.written:
        _deepspeed_optimizer(config.section("optimizer"))
    if "scheduler" in config.written:
        _deepspeed_schedule(config.section("scheduler"))
    degrees = {
        "autotp_size": config.section("tensor_parallel").count_if_on("autotp_size") or 1,
        "sequence_parallel_size": config.count_if_on("sequence_parallel_size") or 1,
    }
    config.finish(_DEEPSPEED)
    return degrees


def translate_sharding(recipe: RecipeSection) -> dict[str, int]:
    """Call it after the optimizer and the schedule. Returns the degrees over which GPUs share a micro-batch."""
    _fsdp(recipe)
    config = section_or_file(recipe, "deepspeed")
    return _deepspeed(config) if config else {}
