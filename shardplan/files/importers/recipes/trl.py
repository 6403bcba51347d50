"""Translates the YAML of one of TRL's scripts: sft, dpo, kto or reward."""

from shardplan.files.importers.peft import target_names
from shardplan.files.importers.recipes.lora import LoraEntries
from shardplan.files.importers.recipes.objectives import has_no_dropout, translate_dpo_loss
from shardplan.files.importers.recipes.section import LOADING, SPEED, UNUSED, KeyTable, RecipeSection
from shardplan.files.importers.recipes.sources import (
    Dataset,
    datasets_at,
    put_evaluation_data,
    put_held_out,
    put_training_data,
    warn_of_streaming,
    with_split,
)
from shardplan.files.importers.recipes.trainer import (
    put_router_loss,
    translate_keeping,
    translate_model,
    translate_precision,
    translate_trainer,
    warn_of_other_gpus,
)
from shardplan.files.importers.recipes.trainer_keys import TRAINER_KEYS
from shardplan.schemas import codes
from shardplan.schemas.spec.tokenizer import TEMPLATE_SUFFIXES

KEYS = KeyTable(
    translated="""
        objective model_name_or_path model_revision trust_remote_code router_aux_loss_coef use_peft lora_r lora_alpha
        lora_dropout lora_target_modules lora_target_parameters lora_modules_to_save use_rslora use_dora load_in_8bit
        load_in_4bit dataset_name dataset_config dataset_train_split dataset_test_split dataset_streaming datasets
        streaming test_split_size dataset_text_field chat_template_path chat_template eos_token max_length
        max_seq_length packing packing_strategy completion_only_loss assistant_only_loss loss_type loss_weights
        label_smoothing beta desirable_weight undesirable_weight center_rewards_coefficient disable_dropout""",
    left_out={
        SPEED: """
            attn_implementation use_liger padding_free pad_to_multiple_of eval_packing activation_offloading
            precompute_ref_log_probs precompute_ref_batch_size ignore_bias_buffers accelerate_config num_processes""",
        LOADING: """
            dtype torch_dtype lora_task_type use_bnb_nested_quant bnb_4bit_quant_storage dataset_num_proc
            preprocessing_num_workers shuffle_dataset pad_token env""",
        UNUSED: "f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps",
    },
    refused={
        "overrides of the model's config": "model_init_kwargs",
        "way to skip preparing the data": "dataset_kwargs",
        "such variant of DPO": "ld_alpha use_weighting rpo_alpha",
        "reference that follows the model": "sync_ref_model",
        "separate limits for the prompt and the answer": "max_prompt_length max_completion_length",
        "online reinforcement learning": "num_generations reward_funcs reward_model_name_or_path use_vllm",
    },
    fixed={"truncation_mode": ("keep_start",), "f_divergence_type": ("reverse_kl",), "bnb_4bit_quant_type": ("nf4",)},
)
_DATASET_KEYS = KeyTable(
    translated="path name data_dir data_files split columns", refused={"mixture that cuts datasets short": "fraction"}
)

# The file does not name its script. Each of these has keys that the ones before it lack.
_OWN_KEYS = {
    "kto": "desirable_weight undesirable_weight",
    "reward": "center_rewards_coefficient",
    "dpo": "beta loss_weights label_smoothing f_divergence_type precompute_ref_log_probs",
    "sft": "packing dataset_text_field assistant_only_loss completion_only_loss",
}
_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4}
_SFT_LOSSES = {"nll": "nll", "chunked_nll": "nll"}
_OVERFLOWS = {"bfd": "truncate", "bfd_split": "split", "wrapped": "split"}


def _implied_objective(recipe: RecipeSection) -> str:
    loss = recipe.options.get("loss_type")
    if loss and loss not in (*_SFT_LOSSES, "dft"):
        return "kto" if loss in ("kto", "apo_zero_unpaired") else "dpo"
    if recipe.options.get("lora_task_type") == "SEQ_CLS":
        return "reward"
    found = next((name for name, keys in _OWN_KEYS.items() if not recipe.written.isdisjoint(keys.split())), None)
    if found is None:
        message = "no key says which of TRL's scripts this is for, so it is read as sft"
        recipe.report(codes.RECIPE_DIFFERS, "", message, "say so with --set objective=sft, or dpo, kto or reward")
    return found or "sft"


def _objective(recipe: RecipeSection) -> str:
    if "objective" in recipe.written:
        name = recipe.choice("objective", {name: name for name in _LEARNING_RATES}, "sft", "scripts of TRL")
    else:
        name = _implied_objective(recipe)
    if name == "sft":
        recipe.choice("loss_type", _SFT_LOSSES, "nll", "losses")
        return name
    recipe.put("objective.name", "objective", name, "TRL's script")
    if name == "reward":
        recipe.copy("objective.center_weight", "center_rewards_coefficient")
        return name
    recipe.copy("objective.beta", "beta", 0.1)
    if name == "dpo":
        translate_dpo_loss(recipe, "loss_type", "loss_weights", "label_smoothing")
    else:
        recipe.choice("loss_type", {"kto": "kto"}, "kto", "losses")
        recipe.copy("objective.desirable_weight", "desirable_weight")
        recipe.copy("objective.undesirable_weight", "undesirable_weight")
    return name


def _lora(recipe: RecipeSection) -> None:
    lora, objective = LoraEntries(recipe), recipe.draft.objective
    for key, bits in (("load_in_4bit", 4), ("load_in_8bit", 8)):
        if recipe.flag(key):
            lora.quantize(key, bits)
    lora.give("rank", "lora_r", recipe.take("lora_r") or 16)
    lora.give("alpha", "lora_alpha", recipe.take("lora_alpha") or 32)
    lora.dropout(
        "lora_dropout",
        0.05,
        (has_no_dropout(objective) or objective == "reward") and recipe.flag("disable_dropout", True),
    )
    modules = recipe.take("lora_target_modules")
    # TRL takes a list of one name as that name alone.
    modules = modules[0] if modules == ["all-linear"] and isinstance(modules, list) else modules
    targets = target_names(modules) + list(recipe.names("lora_target_parameters"))
    if not targets:
        how = "q_proj and v_proj are adapted, which is peft's choice for most models"
        recipe.differs("lora_target_modules", how, "list the modules")
    lora.give("targets", "lora_target_modules", targets or ["q_proj", "v_proj"])
    lora.switch_on({"use_dora": "dora", "use_rslora": "rslora"})
    lora.also_train("lora_modules_to_save", recipe.names("lora_modules_to_save"))
    lora.put("use_peft")


def _mixed_dataset(section: RecipeSection, text: str | None) -> list[Dataset]:
    found = with_split(datasets_at(section, "path", section.text("data_dir") or ""), "split", section.text("split"))
    selected = section.names("columns")
    columns: dict[str, object] = {("text" if name == text else name): name for name in selected}
    if selected:
        columns["others"] = "ignore"
    subset, named = section.text("name"), columns or (text and {"text": text})
    section.finish(_DATASET_KEYS)
    return [each.with_option("subset", "name", subset).with_option("columns", "columns", named) for each in found]


def _datasets(recipe: RecipeSection) -> None:
    text = recipe.text("dataset_text_field")
    text = None if text == "text" else text
    if sections := recipe.sections("datasets"):
        put_training_data([dataset for each in sections for dataset in _mixed_dataset(each, text)])
        put_held_out(recipe, "test_split_size")
        return
    subset, columns = recipe.text("dataset_config"), text and {"text": text}
    whole = [
        each.with_option("subset", "dataset_config", subset).with_option("columns", "dataset_text_field", columns)
        for each in datasets_at(recipe, "dataset_name")
    ]
    training = with_split(whole, "dataset_train_split", recipe.text("dataset_train_split"))
    put_training_data(training)
    if recipe.options.get(recipe.either_key("eval_strategy", "evaluation_strategy")) not in (None, False, "no"):
        split = recipe.text("dataset_test_split") or "test"
        testing = [each.with_option("split", "dataset_test_split", split) for each in whole]
        put_evaluation_data(recipe, "dataset_test_split", testing, training)


def _data(recipe: RecipeSection) -> bool:
    """Returns whether examples are packed."""
    _datasets(recipe)
    for key in ("dataset_streaming", "streaming"):
        if recipe.flag(key):
            warn_of_streaming(recipe, key)
    if not str(recipe.options.get("chat_template_path") or ".jinja").endswith(TEMPLATE_SUFFIXES):
        how = "of that model's tokens, only those in its template are added"
        recipe.differs("chat_template_path", how, "list any others in tokenizer.add_tokens")
    recipe.copy("tokenizer.chat_template", recipe.either_key("chat_template_path", "chat_template"))
    recipe.copy("tokenizer.eos_token", "eos_token")
    objective, key = recipe.draft.objective, recipe.either_key("max_length", "max_seq_length")
    packs = objective == "sft" and recipe.flag("packing")
    if packs and recipe.options.get("packing_strategy") == "wrapped":
        recipe.differs("packing_strategy", "a packed example never attends to the others", "nothing needs to change")
    if key in recipe.options and key not in recipe.written:
        recipe.differs(key, "an example past 2,048 tokens is an error", "set it to the longest example's length")
    else:
        recipe.copy("data.max_length", key, 1024)
        overflow = recipe.choice("packing_strategy", _OVERFLOWS, "bfd", "strategies") if packs else "truncate"
        recipe.put("data.overflow", key, "drop" if objective == "reward" else overflow, f"what happens past {key}")
    if objective == "sft" and not recipe.flag("assistant_only_loss"):
        skips_prompts = recipe.flag("completion_only_loss", True)
        key = "assistant_only_loss" if skips_prompts else "completion_only_loss"
        recipe.put("data.train_on", key, "all_but_prompts" if skips_prompts else "all")
    return packs


def translate(recipe: RecipeSection) -> None:
    translate_model(recipe, "model_name_or_path", "model_revision")
    objective = _objective(recipe)
    is_fp16 = recipe.flag("fp16")
    translate_precision(recipe, "bf16", recipe.flag("bf16", not is_fp16), is_fp16)
    packs = _data(recipe)
    if recipe.flag("use_peft"):
        _lora(recipe)
    for key in ("load_in_4bit", "load_in_8bit"):
        if recipe.flag(key):
            recipe.invalid(key, "needs use_peft, since quantised weights cannot be trained", "set use_peft")
    if objective == "kto":
        recipe.options["train_sampling_strategy"] = recipe.options.get("train_sampling_strategy") or "sequential"
    warn_of_other_gpus(recipe, "num_processes", recipe.count("num_processes"))
    at_once = translate_trainer(recipe, _LEARNING_RATES[objective], 10, packs, {})
    if coefficient := recipe.number("router_aux_loss_coef"):
        put_router_loss(recipe, "router_aux_loss_coef", coefficient, at_once)
    translate_keeping(recipe, None, None)
    recipe.finish(KEYS, TRAINER_KEYS)
