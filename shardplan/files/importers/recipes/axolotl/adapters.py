"""Which weights an axolotl recipe trains, and at which rates."""

import re

from shardplan.compiler.adapters.targets import LINEAR_MODULES, PATTERN
from shardplan.files.importers.peft import INITS, target_names
from shardplan.files.importers.recipes.axolotl.keys import QUANTIZATION_KEYS
from shardplan.files.importers.recipes.lora import LoraEntries, put_adapters, put_group, selective, translate_lora_plus
from shardplan.files.importers.recipes.objectives import has_no_dropout
from shardplan.files.importers.recipes.section import KeyTable, RecipeSection
from shardplan.files.importers.translation import as_list

_ADAPTERS = {"": "", "lora": "lora", "qlora": "qlora"}
_OF_THE_MODEL = re.compile(r"\^?(?!base_model)\w\w[^|]*")
_ROWS_OF_A_WEIGHT = re.compile(r".+\[\d*(:\d*)?\]")


def _lora_targets(recipe: RecipeSection, lora: LoraEntries) -> None:
    is_linear = recipe.flag("lora_target_linear")
    named = target_names(recipe.take("lora_target_modules")) + list(recipe.names("lora_target_parameters"))
    key = "lora_target_linear" if is_linear else "lora_target_modules"
    if targets := [*[LINEAR_MODULES] * is_linear, *named]:
        lora.give("targets", key, targets)
    elif "lora_model_dir" not in recipe.written:
        recipe.refuse(key, "it is empty, and peft's own choice depends on the model", "list the modules")


def _lora(recipe: RecipeSection, is_qlora: bool) -> None:
    lora, saved = LoraEntries(recipe), recipe.text("lora_model_dir")
    if is_qlora:
        recipe.take("load_in_4bit")
        lora.quantize("adapter", 4, "quantize_moe_experts")
        recipe.section("bnb_config_kwargs").finish(QUANTIZATION_KEYS)
    elif recipe.flag("load_in_8bit"):
        lora.quantize("load_in_8bit", 8, "quantize_moe_experts")
    elif recipe.flag("load_in_4bit"):
        recipe.leave_out("load_in_4bit", "axolotl quantises to 4 bits only with adapter: qlora")
    for ours, theirs in (("rank", "lora_r"), ("alpha", "lora_alpha")):
        if not saved:
            recipe.require(theirs)
        lora.give(ours, theirs, recipe.take(theirs))
    lora.dropout("lora_dropout", 0, has_no_dropout(recipe.draft.objective))
    _lora_targets(recipe, lora)
    lora.give("layers", "peft_layers_to_transform", as_list(recipe.take("peft_layers_to_transform")) or None)
    lora.switch_on({"peft_use_dora": "dora", "peft_use_rslora": "rslora"})
    if "peft_init_lora_weights" in recipe.written:
        inits = {str(name): ours for name, ours in INITS.items()}
        recipe.options["peft_init_lora_weights"] = str(recipe.options["peft_init_lora_weights"])
        lora.give(
            "init_a", "peft_init_lora_weights", recipe.choice("peft_init_lora_weights", inits, "True", "initialisers")
        )
    lora.also_train("lora_modules_to_save", recipe.names("lora_modules_to_save"))
    if saved:
        lora.start_from("lora_model_dir", saved)
    lora.put("adapter")
    translate_lora_plus(recipe)


def _unfrozen(recipe: RecipeSection, patterns: list[str]) -> None:
    """Each is matched at the start of a name, and its dots are literal, except in `.+`."""
    if any(map(_ROWS_OF_A_WEIGHT.fullmatch, patterns)):
        hint = "name whole weights; tokenizer.train_tokens trains single rows of the embedding"
        recipe.refuse("unfrozen_parameters", "shardplan cannot train a range of a weight's rows", hint)
    escaped = (re.sub(r"\.(?!\+)", r"\\.", each) for each in patterns)
    entry = selective(recipe, "unfrozen_parameters", [f"{PATTERN}(?:{each}).*" for each in escaped])
    put_adapters(recipe, "unfrozen_parameters", [entry])


def _unfrozen_beside_lora(recipe: RecipeSection, patterns: list[str]) -> None:
    """Under peft every name starts with base_model, so patterns for the model's own names match nothing there."""
    if not all(map(_OF_THE_MODEL.fullmatch, patterns)):
        recipe.refuse("unfrozen_parameters", "shardplan cannot freeze a part of an adapter", "use lora_modules_to_save")
    elif patterns:
        how = "the adapter is trained, where in axolotl these patterns match no name and would freeze it"
        recipe.differs("unfrozen_parameters", how, "remove it; lora_modules_to_save also trains whole modules")


def translate_adapters(recipe: RecipeSection) -> None:
    adapter = recipe.choice("adapter", _ADAPTERS, "", "adapters")
    patterns = recipe.names("unfrozen_parameters")
    if adapter:
        _lora(recipe, adapter == "qlora")
        _unfrozen_beside_lora(recipe, patterns)
        return
    for key in ("load_in_4bit", "load_in_8bit"):
        if recipe.flag(key):
            recipe.invalid(key, "needs an adapter, since quantised weights cannot be trained", "set adapter")
    if patterns:
        _unfrozen(recipe, patterns)


def translate_rates(recipe: RecipeSection, spares_embeddings: bool) -> None:
    """The embeddings have no decay if `spares_embeddings`, or if any weights have a rate of their own."""
    scale, rate = recipe.number("embedding_lr_scale"), recipe.number("embedding_lr")
    groups = recipe.sections("lr_groups")
    trains_embeddings = not recipe.draft.has("adapter") or "selective" in str(recipe.draft.content["adapter"])
    if (scale or rate or groups or spares_embeddings) and trains_embeddings:
        key, own = (
            ("embedding_lr_scale", {"lr_ratio": scale}) if scale else ("embedding_lr", {"lr": rate} if rate else {})
        )
        put_group(recipe, key, {"targets": ["embedding", "head"], **own, "weight_decay": 0})
    for group in groups:
        group.take("name")
        put_group(group, "lr", {"targets": group.names("modules"), "lr": group.number("lr")})
        group.finish(KeyTable("name modules lr"))
