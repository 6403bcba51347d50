"""Translates a peft adapter_config.json."""

from collections.abc import Mapping

from shardplan.compiler.adapters.targets import ALL_LINEAR, PATTERN
from shardplan.files.importers.translation import Entry, PeerSection, as_list
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic

# These keys say where the adapter came from, follow from the model, or act only with an option that is refused.
_IGNORED_KEYS = (
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "fan_in_fan_out",
    "layers_pattern", "megatron_core", "qalora_group_size", "runtime_config",
)  # fmt: skip
INITS = {True: "kaiming", "gaussian": "gaussian"}
SCORING_HEADS = ("score", "classifier")
_IA3_LAYERS = {"k_proj", "v_proj", "down_proj"}


def target_names(value: object) -> list[object]:
    """peft reads a single string as a regular expression, and a list as module names."""
    if not isinstance(value, str):
        return as_list(value)
    return [value if value == ALL_LINEAR else PATTERN + value]


def _lora(config: PeerSection) -> Entry:
    entry = Entry("lora", {"rank": 8, "alpha": 8})
    renamed = {
        "r": "rank",
        "lora_alpha": "alpha",
        "lora_dropout": "dropout",
        "use_rslora": "rslora",
        "use_dora": "dora",
    }
    config.rename(entry, renamed)
    targets = target_names(config.take("target_modules")) + as_list(config.take("target_parameters"))
    if not targets:
        config.refuse("target_modules", "it is empty, and peft's own choice depends on the model", "list the modules")
    config.give(entry, "targets", "target_modules", targets or ["all"])
    config.give(entry, "exclude", "exclude_modules", target_names(config.take("exclude_modules")))
    config.give(entry, "layers", "layers_to_transform", as_list(config.take("layers_to_transform")) or None)
    init = config.options.pop("init_lora_weights", True)
    if isinstance(init, bool | str) and init in INITS:
        entry.options["init_a"] = INITS[init]
    elif init is False:
        entry.options["init_b"] = "kaiming"
    else:
        config.refuse(
            "init_lora_weights", f"{init} is not an initialisation that shardplan has", "use true or gaussian"
        )
    return entry


def _ia3(config: PeerSection) -> Entry:
    targets, feedforward = config.take("target_modules"), config.take("feedforward_modules")
    if targets and (set(map(str, as_list(targets))) != _IA3_LAYERS or as_list(feedforward) != ["down_proj"]):
        why = "IA3 scales the keys, the values and the input of the MLP's last layer, and these are others"
        config.refuse("target_modules", why, "remove it, or write adapter: {scheme: ia3}")
    if config.options.pop("init_ia3_weights", True) is not True:
        config.refuse("init_ia3_weights", "the vectors always start as ones")
    return Entry("ia3")


def _base_weights(config: PeerSection) -> list[Entry]:
    """The model's own weights that peft trains beside the adapter."""
    targets = as_list(config.take("modules_to_save"))
    bias = config.take("bias")
    if not config.take("ensure_weight_tying") and any(name not in SCORING_HEADS for name in targets):
        message = "if modules_to_save names a tied weight, it is trained tied, where peft trains separate copies"
        config.diagnostics.append(
            codes.TIE_KEPT.at("adapter.file", message, "ensure_weight_tying makes peft do the same")
        )
    if bias == "all":
        targets.append("bias")
    elif bias not in (None, "none"):
        config.refuse("bias", f"{bias} has no equivalent", "use all, or add a selective entry that names the biases")
    entry = Entry("selective")
    config.give(entry, "targets", "modules_to_save", [name for name in targets if name not in SCORING_HEADS])
    return [entry] if entry.options["targets"] else []


def _token_rows(config: PeerSection, spec_sets_rows: bool) -> None:
    key, why = "trainable_token_indices", "the spec's tokenizer section says which tokens' rows are trained"
    if spec_sets_rows:
        config.note_if_set(key, why)
    elif config.take(key):
        config.refuse(key, why, "list the tokens in tokenizer.train_tokens or tokenizer.add_tokens")


def from_peft(content: Mapping[str, object], diagnostics: list[Diagnostic], spec_sets_rows: bool) -> list[Entry]:
    config = PeerSection("", {key: value for key, value in content.items() if key not in _IGNORED_KEYS}, diagnostics)
    method, task = config.take("peft_type"), config.take("task_type")
    if method not in ("LORA", "IA3"):
        hint = (
            "shardplan's ptuning has NeMo's encoder: write it in the spec"
            if method == "P_TUNING"
            else "use LORA or IA3"
        )
        config.refuse("peft_type", f"shardplan does not train peft's {method}", hint)
        return []
    if task not in (None, "CAUSAL_LM"):
        hint = "write lora and mlp_head, with its out_features, in the spec" if task == "SEQ_CLS" else "use CAUSAL_LM"
        config.refuse("task_type", f"the file does not say enough to train {task}", hint)
    entries = [_lora(config) if method == "LORA" else _ia3(config), *_base_weights(config)]
    _token_rows(config, spec_sets_rows)
    config.refuse_the_rest()
    return entries
