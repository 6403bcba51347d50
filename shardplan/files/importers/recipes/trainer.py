"""What the peers take from transformers' `Trainer`: the model, batch, length, precision, saving and evaluating."""

import math
from collections.abc import Mapping

from shardplan.files.importers.recipes.optimizers import translate_optimizer, translate_schedule
from shardplan.files.importers.recipes.section import SPEED, RecipeSection
from shardplan.files.importers.recipes.sharding import translate_sharding

_SEED = 42
_SAVE_STEPS = 500
_ALL_CHECKPOINTS = 1_000_000
_STRATEGIES = {"no": "no", "False": "no", "steps": "steps", "epoch": "epoch", "best": "best"}


def translate_model(recipe: RecipeSection, key: str, revision_key: str) -> None:
    recipe.require(key)
    recipe.put("model.source", key, recipe.text(key), is_copy=True)
    revision = recipe.text(revision_key)
    recipe.put("model.revision", revision_key, None if revision == "main" else revision, is_copy=True)
    recipe.put("model.trust_remote_code", "trust_remote_code", recipe.flag("trust_remote_code") or None, is_copy=True)


def warn_of_other_gpus(recipe: RecipeSection, key: str, stated: int | None) -> None:
    """For a key that says how many GPUs the recipe is for."""
    if stated and stated != (devices := recipe.draft.cluster.devices):
        how = f"the recipe is for {stated} GPUs, and its batch is worked out for {devices}"
        recipe.differs(key, how, f"give --gpus {stated}, or change gradient_accumulation_steps")
    recipe.leave_out(key, SPEED)


def shared_degrees(recipe: RecipeSection, *keys: str) -> dict[str, int]:
    """Degrees whose GPUs share a micro-batch. They count towards the batch, and the layout is the compiler's."""
    degrees = {key: recipe.count_if_on(key) or 1 for key in keys}
    if recipe.draft.cluster.devices % (span := math.prod(degrees.values())):
        warn_of_other_gpus(recipe, max(degrees, key=degrees.__getitem__), span)
    for key in keys:
        recipe.leave_out(key, SPEED)
    return degrees


def translate_batch(recipe: RecipeSection, key: str, micro_batch: int, degrees: Mapping[str, int], packs: bool) -> int:
    """`key` is the micro-batch's, which the GPUs of one of `degrees` share. Returns the examples run at once."""
    draft = recipe.draft
    if isinstance(accelerator := recipe.options.get("accelerator_config"), dict) and accelerator.get("split_batches"):
        why = "split_batches divides a micro-batch among the GPUs"
        recipe.refuse("accelerator_config", why, f"remove split_batches, and divide {key} by the number of GPUs")
    accumulation = recipe.count("gradient_accumulation_steps") or 1
    ranks = max(draft.cluster.devices // math.prod(degrees.values()), 1)
    shared = "".join(f" / {name} {degree}" for name, degree in degrees.items() if degree > 1)
    product = f"{key} {micro_batch} x gradient_accumulation_steps {accumulation} x {draft.cluster.devices} GPUs{shared}"
    examples, length = micro_batch * accumulation * ranks, draft.get("data.max_length")
    if packs and isinstance(length, int):
        recipe.put("train.batch_tokens", key, examples * length, f"{product} x {length} packed tokens")
    else:
        recipe.put("train.batch_size", key, examples, product)
    return micro_batch * ranks


def put_router_loss(section: RecipeSection, key: str, coefficient: float | None, examples_at_once: int) -> None:
    """The peers balance the routing of each micro-batch."""
    section.put("train.router_loss.coefficient", key, coefficient, is_copy=True)
    section.put("train.router_loss.batch_size", key, examples_at_once, f"{key}, over a micro-batch of each GPU")


def translate_length(recipe: RecipeSection, epochs_key: str, default_epochs: int) -> None:
    if steps := recipe.count_if_on("max_steps"):
        recipe.put("train.steps", "max_steps", steps, is_copy=True)
    else:
        recipe.copy("train.epochs", epochs_key, default_epochs)
    recipe.copy("train.seed", "seed", _SEED)
    if recipe.flag("dataloader_drop_last"):
        recipe.differs("dataloader_drop_last", "no example is dropped to fill a batch", "remove it")


def translate_precision(recipe: RecipeSection, key: str, is_bf16: bool, is_fp16: bool) -> None:
    """`key` is the one that asks for bf16."""
    if is_fp16 and not is_bf16:
        recipe.differs("fp16", "bf16 takes the place of fp16", "on a GPU without bf16, use --set precision=fp32")
        key = "fp16"
    recipe.put("precision", key, "bf16" if is_bf16 or is_fp16 else "fp32")


def every(recipe: RecipeSection, steps: float) -> object:
    """Below 1, `steps` is a share of the run."""
    if steps >= 1:
        return int(steps)
    if isinstance(length := recipe.draft.get("train.steps"), int):
        return math.ceil(steps * length)
    epochs = recipe.draft.get("train.epochs")
    return {"per_epoch": max(round(1 / max(steps * epochs, 1e-6)), 1) if isinstance(epochs, int | float) else 1}


def _translate_interval(recipe: RecipeSection, ours: str, keys: tuple[str, str], default: str, steps: float) -> None:
    """`keys` are those of the strategy and of the steps. `default` and `steps` are their defaults."""
    strategy_key, steps_key = keys
    if recipe.options.get(strategy_key) is False:
        recipe.options[strategy_key] = "no"
    match recipe.choice(strategy_key, _STRATEGIES, default, "strategies"):
        case "steps":
            steps = recipe.number(steps_key) or steps
            recipe.put(ours, steps_key, every(recipe, steps), is_copy=steps >= 1)
        case "epoch":
            recipe.put(ours, strategy_key, "epoch")
        case "best" if recipe.draft.has("data.eval"):
            recipe.put("train.keep_best", strategy_key, True)


def translate_saving(recipe: RecipeSection, default_strategy: str) -> None:
    _translate_interval(
        recipe, "train.checkpoint_every", ("save_strategy", "save_steps"), default_strategy, _SAVE_STEPS
    )


def translate_evaluating(recipe: RecipeSection, default_strategy: str, logging_steps: float) -> None:
    """Without `eval_steps`, a Trainer evaluates whenever it logs."""
    key = recipe.either_key("eval_strategy", "evaluation_strategy")
    logged = recipe.options.get("logging_steps")
    steps = logged if isinstance(logged, int | float) and 0 < logged < math.inf else logging_steps
    _translate_interval(recipe, "train.eval_every", (key, "eval_steps"), default_strategy, steps)


def translate_keeping(recipe: RecipeSection, default_limit: int | None, patience_key: str | None) -> None:
    """Which checkpoints stay, and whether the run may stop early."""
    if recipe.draft.has("train.checkpoint_every"):
        limit = recipe.count_if_on("save_total_limit") or default_limit
        comment = "" if limit else "without save_total_limit, every checkpoint is kept"
        recipe.put("train.keep_checkpoints", "save_total_limit", limit or _ALL_CHECKPOINTS, comment, is_copy=True)
    if not recipe.draft.has("data.eval"):
        return
    if patience_key:
        recipe.put("train.patience", patience_key, recipe.count_if_on(patience_key), is_copy=True)
    if recipe.flag("load_best_model_at_end"):
        recipe.put("train.keep_best", "load_best_model_at_end", True, is_copy=True)
        how = "the best checkpoint is kept, but the run exports its last step"
        recipe.differs("load_best_model_at_end", how, "`shardplan export --best` exports the best")


def translate_trainer(
    recipe: RecipeSection, default_rate: float, logging_steps: int, packs: bool, degrees: Mapping[str, int]
) -> int:
    """For a peer that takes `TrainingArguments` as they are. Returns the examples that it runs at once."""
    translate_length(recipe, "num_train_epochs", 3)
    translate_optimizer(recipe, "optim", default_rate)
    translate_schedule(recipe, "lr_scheduler_type", "linear")
    key = recipe.either_key("per_device_train_batch_size", "per_gpu_train_batch_size")
    at_once = translate_batch(recipe, key, recipe.count(key) or 8, {**degrees, **translate_sharding(recipe)}, packs)
    orders = {"random": None, "group_by_length": None, "sequential": False}
    recipe.put(
        "data.shuffle", "train_sampling_strategy", recipe.choice("train_sampling_strategy", orders, "random", "orders")
    )
    translate_saving(recipe, "steps")
    if recipe.draft.has("data.eval"):
        translate_evaluating(
            recipe, "steps" if recipe.flag("do_eval") and "eval_steps" in recipe.written else "no", logging_steps
        )
    recipe.put("output", "output_dir", recipe.text("output_dir") or "trainer_output", is_copy=True)
    return at_once
