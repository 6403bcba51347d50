"""How a checkpoint's weights are stored, from its `quantization_config`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice, product
from typing import NamedTuple, get_args

from shardplan.schemas.serving.shape import (
    DENSE,
    EXPERTS,
    FULL,
    RECURRENT,
    WINDOW,
    Part,
    Projection,
    Storage,
    WeightFormat,
)
from shardplan.serving.config_reader import ConfigReader, as_list, as_mapping, as_size

_PACKED_INTEGERS = ("awq", "gptq", "auto-round", "auto_round", "awq_marlin", "gptq_marlin", "moe_wna16")
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_MLP_BLOCKS = ("mlp", "feed_forward", "mixer", "block_sparse_moe", "ffn")

# For each projection: the kinds of layer that have it, and the names that one of its matrices goes by.
_PROJECTIONS: dict[Projection, tuple[str, tuple[str, ...]]] = {
    "attention": (
        FULL + WINDOW,
        ("self_attn.q_proj", "self_attn.q_b_proj", "self_attn.qkv_proj", "attn.wq_b", "mixer.q_proj"),
    ),
    "attention_output": (FULL + WINDOW, ("self_attn.o_proj", "attn.wo_b", "mixer.o_proj")),
    "recurrent": (RECURRENT, ("linear_attn.in_proj_qkv", "linear_attn.in_proj_qkvz", "mamba.in_proj", "mixer.in_proj")),
    "recurrent_output": (RECURRENT, ("linear_attn.out_proj", "mamba.out_proj", "mixer.out_proj")),
    "dense": (DENSE, tuple(f"{block}.down_proj" for block in _MLP_BLOCKS)),
    "shared": (
        EXPERTS,
        (
            *(f"{block}.shared_expert{plural}.down_proj" for block in _MLP_BLOCKS for plural in ("", "s")),
            *("ffn.shared_experts.w2", "shared_mlp.output_linear", "share_expert.down_proj"),
        ),
    ),
    "experts": (
        EXPERTS,
        (
            *("mlp.experts.0.down_proj", "mixer.experts.0.down_proj", "feed_forward.experts.down_proj"),
            *("block_sparse_moe.experts.0.w2", "ffn.experts.0.w2"),
        ),
    ),
}
_EXPERTS_BESIDE_AN_MLP = ("experts.0.down_proj", "moe.experts.0.down_proj")


class _Format(NamedTuple):
    name: str
    bits: float
    output_multiple: int = 1
    input_multiple: int = 1


_PLAIN = _Format("", 16)
_MXFP4 = _Format("mxfp4", 4.25)  # engines pad these, so any shard will do


def _globs(entry: str) -> Iterator[str]:
    """The common forms of a `re:` entry, as globs. A file's own regular expression is never run."""
    if not entry.startswith("re:"):
        yield entry
        return
    pattern = re.sub(r"\.[*+]|\\d[*+]|\[0-9\][*+]", "*", entry[3:].strip("^$")).replace("\\.", ".").replace("[.]", ".")
    choices = [piece.split("|") for piece in re.split(r"[()]", pattern)]
    yield from map("".join, islice(product(*choices), 64))


def _layers_by_glob(entries: Iterable[str]) -> dict[str, set[str]]:
    """The language model's modules among `entries`: each glob, with the numbers of the layers it covers, or "all"."""
    numbers: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        if re.search(r"vis(ion|ual)|audio|mtp|experts\.[1-9]", entry):  # the first expert stands for all
            continue
        for glob in _globs(entry[:200]):
            if numbered := re.match(r".*?layers\.([0-9]+)(.*)", glob):
                numbers[f"layers.#{numbered[2]}"].add(numbered[1])
            else:
                numbers[re.sub(r"^.*?layers\.", "layers.", glob)].add("all")
    return numbers


def _covered(globs: Mapping[str, set[str]], matrices: Iterable[str], layers: set[str]) -> set[str]:
    """Those of `layers` in which a glob names one of the matrices."""
    names = [f".layers.#.{name}." for name in matrices]
    covered: set[str] = set()
    for glob, numbers in globs.items():
        if any(fnmatchcase(name, f"*.{glob.strip('.')}.*") for name in names):
            covered |= numbers
    return layers if "all" in covered else layers & covered


def _blocks(size: object) -> tuple[int, int]:
    """A block's size along the outputs and along the inputs. One number means a square block."""
    output, *rest = [as_size(each) or 1 for each in as_list(size) or [size]]
    return output, rest[0] if rest else output


def _packed(bits: int, group: int | None, has_zero_point: bool = True) -> tuple[float, int, int]:
    """Integers packed into 32-bit words, with a 16-bit scale and perhaps a zero point for each group."""
    overhead = (16 + bits * has_zero_point) / group if group else 0
    per_word = max(1, 32 // bits)
    return bits + overhead, per_word, group or 1


def _format(settings: ConfigReader, method: str) -> _Format | None:
    """None if the method, or the size of its blocks, is not known."""
    group = as_size(settings.get("group_size", "q_group_size"))  # -1 is one scale for each output, and no group
    if method in _PACKED_INTEGERS or "awq" in method:
        if settings.get("group_size", "q_group_size") is None:
            settings.unknown.append("group_size")
        return _Format(method, *_packed(as_size(settings.get("bits", "w_bit")) or 4, group))
    if "mxfp4" in method:
        return _MXFP4._replace(name=method)
    if "fp4" in method:
        return _Format(method, 4 + 8 / (group or 16), 1, group or 16)
    if "mxfp8" in method:
        return _Format(method, 8.25, 1, 32)
    if "fp8" in method:
        default = 128 if "_pb" in method or "block" in method else 1
        return _Format(method, 8, *_blocks(settings.get("weight_block_size", "block_size") or default))
    groups = as_mapping(settings.get("config_groups")).values()
    schemes = [ConfigReader(as_mapping(as_mapping(each).get("weights"))) for each in groups]
    found = {_scheme_storage(scheme) for scheme in schemes if scheme.size("num_bits")}
    return _Format(method, *found.pop()) if len(found) == 1 else None


def _scheme_storage(scheme: ConfigReader) -> tuple[float, int, int]:
    """The bits and multiples of one scheme of a compressed-tensors config."""
    bits = scheme.size("num_bits") or 8
    group = as_size(scheme.get("group_size"))
    if block := scheme.get("block_structure"):
        return bits, *_blocks(block)
    if group is None:
        return bits, 1, 1
    if scheme.get("type") == "float":  # one 8-bit scale for each group
        return bits + 8 / group, 1, group
    return _packed(bits, group, scheme.get("symmetric") is False)


def _listed_formats(settings: ConfigReader) -> dict[_Format, list[str]] | None:
    """The modules in each format, for a checkpoint that names the format of each. None if one is not known."""
    modules: dict[_Format, list[str]] = defaultdict(list)
    known: dict[str, _Format | None] = {}
    for module, entry in as_mapping(settings.get("quantized_layers")).items():
        if (key := str(entry)) not in known:
            reader = ConfigReader(as_mapping(entry), settings.unknown)
            known[key] = _format(reader, str(reader.get("quant_algo")).lower())
        if (found := known[key]) is None:
            return None
        modules[found].append(module)
    return modules or None


def _mean_storage(projection: Projection, formats: list[_Format]) -> Storage:
    """A shard must suit the format of every layer."""
    return Storage(
        projection=projection,
        name=min(formats, key=lambda each: each.bits).name,
        bits=sum(each.bits for each in formats) / len(formats),
        output_multiple=max(each.output_multiple for each in formats),
        input_multiple=max(each.input_multiple for each in formats),
    )


def _storages(
    settings: ConfigReader, usual: _Format, experts: _Format, listed: dict[_Format, list[str]], kinds: Sequence[str]
) -> Iterator[Storage]:
    excluded = [str(entry) for key in _EXCLUSION_KEYS for entry in as_list(settings.get(key))]
    formats_named = (*listed.items(), (usual if listed else _PLAIN, excluded))
    globs = [(each, _layers_by_glob(modules)) for each, modules in formats_named]
    for projection, (letters, matrices) in _PROJECTIONS.items():
        if projection == "experts" and any(DENSE + EXPERTS in kind for kind in kinds):
            matrices = _EXPERTS_BESIDE_AN_MLP
        layers = {str(index) for index, kind in enumerate(kinds) if set(kind) & set(letters)}
        formats = dict.fromkeys(layers, experts if projection == "experts" else usual)
        for each, named in globs:
            formats |= dict.fromkeys(_covered(named, matrices, layers), each)
        yield _mean_storage(projection, list(formats.values()) or [_PLAIN])
    yield _mean_storage("head", [each for each, modules in listed.items() if "lm_head" in modules] or [_PLAIN])


def _settings(described: Mapping[str, object], unknown: list[str]) -> ConfigReader:
    return ConfigReader({**described, **as_mapping(described.get("quantization"))}, unknown)


def weight_format(config: ConfigReader, described: Mapping[str, object], kinds: Sequence[str]) -> WeightFormat | None:
    """`kinds` has the letters of each layer."""
    if not described:
        return None
    settings = _settings(described, config.unknown)
    method = str(settings.get("quant_algo", "quant_method") or "quantised").lower()
    listed = _listed_formats(settings) if method == "mixed_precision" else None
    # A list of formats may refine a checkpoint that is otherwise in FP8.
    unlisted = _format(settings, "fp8") if settings.get("quant_method") == "fp8" else _PLAIN
    if (usual := unlisted if listed else _format(settings, method)) is None:
        config.unknown.append(f"block or group size for its {method} weights")
        return None
    experts = _MXFP4 if config.get("expert_dtype") == "fp4" else usual
    storages = list(_storages(settings, usual, experts, listed or {}, kinds))
    quantized = {each.projection for each in storages if each.name}
    uniform = WeightFormat(
        name=method,
        bits=usual.bits,
        expert_bits=experts.bits,
        output_multiple=usual.output_multiple,
        input_multiple=usual.input_multiple,
        parts=tuple(part for part in get_args(Part) if part in quantized and not listed),
    )
    exceptions = [each for each in storages if uniform.storage(each.projection) != (each if each.name else None)]
    return WeightFormat(**uniform.fields_except("exceptions"), exceptions=tuple(exceptions))


def has_fp8_cache(described: Mapping[str, object]) -> bool:
    scheme = _settings(described, []).get("kv_cache_scheme", "kv_cache_quant_algo")
    if isinstance(scheme, str):
        return scheme.lower() == "fp8"
    return as_mapping(scheme).get("num_bits") == 8 and as_mapping(scheme).get("type") == "float"
