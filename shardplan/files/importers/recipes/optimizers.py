"""A recipe's optimizer and learning-rate schedule, in transformers' names, which all the peers share."""

import json
from contextlib import suppress
from typing import NamedTuple

from shardplan.files.importers.recipes.section import KeyTable, RecipeSection


class _Rule(NamedTuple):
    name: str
    state: str = ""
    """The peer's state, where ours is wider."""


def _rules(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_OPTIMIZERS = {
    **_rules("adamw_torch adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_apex_fused", _Rule("adamw")),
    **_rules("adamw_hf adamw_anyprecision paged_adamw_32bit optimi_adamw", _Rule("adamw")),
    **_rules("adamw_8bit adamw_bnb_8bit adamw_torch_8bit paged_adamw_8bit ao_adamw_8bit", _Rule("adamw_8bit")),
    **_rules("adamw_torch_4bit ao_adamw_4bit", _Rule("adamw_8bit", "4 bits")),
    "ao_adamw_fp8": _Rule("adamw_8bit", "fp8"),
    "sgd": _Rule("sgd"),
    "muon": _Rule("muon"),
}
# With one cycle, which is their default, cosine_with_restarts is cosine. With a power of 1, polynomial is linear.
_SCHEDULES = {
    **{name: name for name in ("linear", "cosine", "constant")},
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
    "cosine_with_restarts": "cosine",
    "polynomial": "linear",
    "warmup_stable_decay": "wsd",
}
_SCHEDULE_OPTIONS = KeyTable(
    translated="min_lr min_lr_rate min_lr_ratio lr_end num_decay_steps",
    refused={"fixed length for the stable phase, which lasts until the decay": "num_stable_steps"},
    fixed={"power": (1,), "warmup_type": ("linear",), "decay_type": ("cosine",)},
)
_POLYNOMIAL_END = 1e-7


def translate_optimizer(recipe: RecipeSection, key: str, default_rate: float | None) -> None:
    """`key` names the optimizer."""
    rule = recipe.choice(key, _OPTIMIZERS, "adamw_torch_fused", "optimizers")
    recipe.put("train.optimizer.name", key, rule.name)
    if rule.state:
        recipe.differs(key, f"the optimizer's state has 8-bit integers in place of {rule.state}", "check counts them")
    if default_rate is None:
        recipe.require("learning_rate")
    rate = recipe.number("learning_rate")
    recipe.put("train.optimizer.lr", "learning_rate", default_rate if rate is None else rate, is_copy=True)
    recipe.put("train.optimizer.weight_decay", "weight_decay", recipe.number("weight_decay") or None, is_copy=True)
    if rule.name != "sgd":
        first, second = recipe.number("adam_beta1"), recipe.number("adam_beta2")
        if (first, second) != (None, None):
            betas = [0.9 if first is None else first, 0.999 if second is None else second]
            recipe.put("train.optimizer.betas", "adam_beta1" if second is None else "adam_beta2", betas)
        recipe.copy("train.optimizer.eps", "adam_epsilon")
    recipe.copy("train.clip.max_norm", "max_grad_norm", 1.0)


def put_lowest_rate(section: RecipeSection, key: str) -> None:
    """`key` gives it as a share of the learning rate."""
    share, rate = section.number(key), section.draft.get("train.optimizer.lr")
    if share and isinstance(rate, float):
        lowest = float(f"{share * rate:.12g}")
        section.put("train.schedule.min_lr", key, lowest, f"{section.named(key)} x learning_rate")


def _schedule_options(options: RecipeSection, written: object) -> None:
    match written:
        case "cosine_with_min_lr":
            options.copy("train.schedule.min_lr", "min_lr")
            put_lowest_rate(options, "min_lr_rate")
        case "polynomial":
            options.copy("train.schedule.min_lr", "lr_end", _POLYNOMIAL_END)
        case "warmup_stable_decay":
            options.require("num_decay_steps")
            options.copy("train.schedule.decay_steps", "num_decay_steps")
            put_lowest_rate(options, "min_lr_ratio")
    one_decay = 1 if written == "cosine_with_restarts" else 0.5
    options.finish(_SCHEDULE_OPTIONS, KeyTable(fixed={"num_cycles": (one_decay,)}))


def translate_schedule(recipe: RecipeSection, key: str, default: str) -> bool:
    """`key` names the schedule. Returns whether it has a warm-up that the recipe leaves to the peer's default."""
    written = recipe.options.get(key) or default
    recipe.put("train.schedule.name", key, recipe.choice(key, _SCHEDULES, default, "schedules"))
    if isinstance(options := recipe.options.get("lr_scheduler_kwargs"), str):
        with suppress(ValueError, RecursionError):  # which is then reported as no mapping
            recipe.options["lr_scheduler_kwargs"] = json.loads(options)
    _schedule_options(recipe.section("lr_scheduler_kwargs"), written)
    if written == "constant":  # which transformers never warms up
        return False
    if (steps := recipe.number("warmup_steps")) and steps >= 1:
        recipe.put("train.schedule.warmup_steps", "warmup_steps", int(steps), is_copy=True)
    elif steps:
        recipe.put("train.schedule.warmup_ratio", "warmup_steps", steps)
    else:
        recipe.put("train.schedule.warmup_ratio", "warmup_ratio", recipe.number("warmup_ratio") or None, is_copy=True)
    return recipe.written.isdisjoint(("warmup_steps", "warmup_ratio"))
