"""The objectives of TRL's trainers, which axolotl also uses."""

from shardplan.files.importers.recipes.section import RecipeSection
from shardplan.files.importers.translation import as_list

_IPO = {"loss": "ipo", "length_normalized": True}
_DPO_LOSSES: dict[str, dict[str, object]] = {"sigmoid": {}, "sigmoid_norm": {"length_normalized": True}, "ipo": _IPO}


def has_no_dropout(objective: str) -> bool:
    """The peers switch all dropout off when they compare log-probabilities."""
    return objective in ("dpo", "kto", "orpo", "simpo")


def put_ipo(recipe: RecipeSection, key: str) -> None:
    """Every peer takes IPO's log-ratio per token."""
    for ours, value in _IPO.items():
        recipe.put(f"objective.{ours}", key, value)


def translate_dpo_loss(recipe: RecipeSection, key: str, weights_key: str, smoothing_key: str) -> None:
    """`key` lists the losses that are summed."""
    names = recipe.names(key) or ["sigmoid"]
    weights = as_list(recipe.take(weights_key)) or [1] * len(names)
    if len(weights) != len(names):
        recipe.invalid(weights_key, f"should have a weight for each entry of {key}")
        return
    losses = dict(zip(names, weights, strict=True))
    recipe.put("objective.sft_weight", key, losses.pop("sft", None))
    if len(losses) != 1 or not losses.keys() <= _DPO_LOSSES.keys():
        why = f"shardplan has no DPO loss {' + '.join(names)[:80]}"
        recipe.refuse(key, why, f"use one of {', '.join(_DPO_LOSSES)}, with or without sft")
        return
    ((name, weight),) = losses.items()
    if weight != 1:
        recipe.refuse(weights_key, f"shardplan cannot weight the {name} loss", "give it the weight 1")
    for ours, value in _DPO_LOSSES[name].items():
        recipe.put(f"objective.{ours}", key, value)
    recipe.leave_out(smoothing_key, f"TRL's {name} loss ignores it")
