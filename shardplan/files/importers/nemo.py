"""Translates the `model.peft` section of a NeMo config, with NeMo's defaults."""

import re
from collections.abc import Callable, Mapping

from shardplan.compiler.wording import either, suggest
from shardplan.files.importers.translation import Entry, PeerSection, as_list
from shardplan.schemas.diagnostic import Diagnostic

_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")
_MOST_HOPS = 32
_MATRICES = {
    "adapter_dim": "rank",
    "adapter_dropout": "dropout",
    "column_init_method": "init_a",
    "row_init_method": "init_b",
}
_MEGATRON_NAMES = {
    "self_attention": "attention",
    "word_embeddings": "embedding",
    "output_layer": "head",
    "final_layernorm": "final_norm",
    **dict.fromkeys(("linear_qkv", "query_key_value"), "attention_qkv"),
    **dict.fromkeys(("linear_proj", "dense"), "attention_dense"),
    **dict.fromkeys(("linear_fc1", "dense_h_to_4h"), "mlp_fc1"),
    **dict.fromkeys(("linear_fc2", "dense_4h_to_h"), "mlp_fc2"),
}


def _at(root: object, path: list[str]) -> object:
    for key in path:
        if not isinstance(root, Mapping) or key not in root:
            raise LookupError(f"the file has no {'.'.join(path)}")
        root = root[key]
    return root


def _resolved(root: object, path: list[str], value: object, hops: int = 0) -> object:
    """Follows `${a.b}` from the root, and `${.b}` from the value's own section."""
    if hops > _MOST_HOPS:
        raise LookupError("its references go round in a circle")
    if isinstance(value, list):
        # A list costs many hops: no option has nested lists, and they could grow without bound.
        return [_resolved(root, path, item, hops + _MOST_HOPS // 2) for item in value]
    if isinstance(value, str) and (found := _REFERENCE.fullmatch(value.strip())):
        dots, name = found.groups()
        start = path[: -len(dots)] if dots else []
        target = start + name.split(".")
        return _resolved(root, target, _at(root, target), hops + 1)
    if isinstance(value, str) and (value == "???" or "${" in value):
        raise LookupError(f"{value} has no value in this file")
    return value


def _section(root: object, path: list[str], diagnostics: list[Diagnostic]) -> PeerSection:
    section = PeerSection(".".join(path), {}, diagnostics)
    try:
        options = _resolved(root, path, _at(root, path))
    except LookupError:
        options = None
    if not isinstance(options, Mapping):
        return section
    for key, value in options.items():
        try:
            section.options[key] = _resolved(root, [*path, key], value)
        except LookupError as error:
            section.refuse(key, error.args[0], "write the value out")
    return section


def _layers(section: PeerSection, entry: Entry) -> None:
    numbers = as_list(section.take("layer_selection"))
    layers = [number - 1 for number in numbers if type(number) is int and number > 0]
    if len(layers) < len(numbers):
        section.refuse("layer_selection", "NeMo counts layers from 1", "list whole numbers from 1")
    section.give(entry, "layers", "layer_selection", layers or None)


def _tying(section: PeerSection, entry: Entry) -> None:
    section.rename(entry, {"weight_tying": "weight_tying"})
    if entry.options.get("weight_tying"):
        section.rename(entry, {"position_embedding_strategy": "position_strategy"})
    section.note_if_set("position_embedding_strategy", "the weights are not tied")


def _low_rank(section: PeerSection, entry: Entry) -> None:
    entry.options |= {"rank": 32, "init_a": "normal", "dropout_position": "post"}
    section.rename(entry, _MATRICES)
    section.note_if_set("a2a_experimental", "it changes how NeMo moves results between GPUs, not what they are")
    _layers(section, entry)


def _lora(section: PeerSection, entry: Entry) -> None:
    _low_rank(section, entry)
    entry.options |= {"variant": "nemo", "targets": ["attention_qkv"]}
    if entry.scheme == "qlora":
        entry.options["quantize"] = "targets"
    section.rename(
        entry, {key: key for key in ("alpha", "variant", "dropout_position")} | {"target_modules": "targets"}
    )
    section.note_if_set("network_alpha", "only sdlora reads it")
    _tying(section, entry)


def _sdlora(section: PeerSection, entry: Entry) -> None:
    _low_rank(section, entry)
    section.give(entry, "network_alpha", "network_alpha", section.take("network_alpha") or None)
    for key in ("alpha", "variant", "target_modules", "dropout_position", "position_embedding_strategy"):
        section.note_if_set(key, "NeMo's sdlora does not read it")


def _bottleneck(section: PeerSection, entry: Entry) -> None:
    section.rename(entry, _MATRICES | {"norm_type": "norm_type"})
    section.give(entry, "norm_position", "norm_position", section.options.pop("norm_position", "pre"))
    if section.take("type") not in (None, "parallel_adapter"):
        section.refuse("type", "NeMo builds a parallel_adapter whatever it says", "use parallel_adapter")
    _layers(section, entry)
    _tying(section, entry)


def _whole_model(*keys: str) -> Callable[[PeerSection, Entry], None]:
    def translate(section: PeerSection, entry: Entry) -> None:
        section.rename(entry, {key: key for key in keys})
        section.note_if_set("layer_selection", f"{entry.scheme} is not in any layer")

    return translate


def _selective(section: PeerSection, entry: Entry) -> None:
    names = [_MEGATRON_NAMES.get(str(name), name) for name in as_list(section.take("tunable_base_param_names"))]
    section.give(entry, "targets", "tunable_base_param_names", names)
    _layers(section, entry)


_SCHEMES: dict[str, tuple[str, Callable[[PeerSection, Entry], None]]] = {
    "lora": ("lora_tuning", _lora),
    "qlora": ("lora_tuning", _lora),
    "sdlora": ("lora_tuning", _sdlora),
    "adapter": ("adapter_tuning", _bottleneck),
    "ia3": ("ia3_tuning", _layers),
    "ptuning": ("p_tuning", _whole_model("virtual_tokens", "embedding_dim", "bottleneck_dim", "init_std")),
    "mlp_head": ("mlp_head_tuning", _whole_model("out_features")),
    "selective": ("selective_tuning", _selective),
}


def peft_section(content: Mapping[str, object]) -> list[str] | None:
    model = content.get("model")
    if isinstance(model, Mapping) and "peft" in model:
        return ["model", "peft"]
    return ["peft"] if "peft" in content else None


def from_nemo(content: Mapping[str, object], path: list[str], diagnostics: list[Diagnostic]) -> list[Entry]:
    peft = _section(content, path, diagnostics)
    if "peft_scheme" not in peft.options and not diagnostics:
        peft.refuse("peft_scheme", "it is missing", f"set it to {either([*_SCHEMES, 'none'])}")
    entries = []
    for scheme in (name.strip() for name in str(peft.take("peft_scheme") or "none").split(",")):
        if scheme in _SCHEMES:
            name, translate = _SCHEMES[scheme]
            section = _section(content, [*path, name], diagnostics)
            entry = Entry(scheme)
            translate(section, entry)
            section.refuse_the_rest()
            entries.append(entry)
        elif scheme != "none":
            peft.refuse(
                "peft_scheme", f"there is no scheme {scheme}", suggest(scheme, _SCHEMES, f"use {either(_SCHEMES)}")
            )
    if peft.take("restore_from_path"):
        peft.refuse("restore_from_path", "shardplan does not read NeMo checkpoints", "set it to null; see init_from")
    for name, _ in _SCHEMES.values():
        peft.take(name)
    peft.refuse_the_rest()
    return entries
