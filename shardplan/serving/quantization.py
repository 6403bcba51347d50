"""How a checkpoint's weights are stored, from its `quantization_config`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import islice, product

from shardplan.schemas.serving.shape import Part, WeightFormat
from shardplan.serving.config_reader import ConfigReader, as_list, as_mapping, as_size

_MXFP4_BITS = 4.25
_PACKED_INTEGERS = ("awq", "gptq", "auto-round", "auto_round", "awq_marlin", "gptq_marlin", "moe_wna16")
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")

# The names that each part's last projection goes by.
_PROJECTIONS: dict[Part, tuple[str, ...]] = {
    "attention": ("self_attn.o_proj", "attn.wo_b", "mixer.o_proj"),
    "recurrent": ("linear_attn.out_proj", "mamba.out_proj", "mixer.out_proj"),
    "dense": ("mlp.down_proj", "feed_forward.down_proj", "mixer.down_proj"),
    "shared": (
        *(
            f"{block}.shared_expert{plural}.down_proj"
            for block in ("mlp", "feed_forward", "mixer")
            for plural in ("", "s")
        ),
        "shared_mlp.output_linear",
    ),
    "experts": ("mlp.experts.0.down_proj", "feed_forward.experts.down_proj", "block_sparse_moe.experts.0.w2"),
}


def _globs(entry: str) -> Iterator[str]:
    """The common forms of a `re:` entry, as globs. A file's own regular expression is never run."""
    if not entry.startswith("re:"):
        yield entry
        return
    pattern = re.sub(r"\.[*+]|\\d[*+]|\[0-9\][*+]", "*", entry[3:].strip("^$")).replace("\\.", ".").replace("[.]", ".")
    choices = [piece.split("|") for piece in re.split(r"[()]", pattern)]
    yield from map("".join, islice(product(*choices), 64))


def _exclusions(settings: ConfigReader) -> dict[str, set[str]]:
    """The language model's unquantised modules: each glob, with the numbers of the layers it covers, or "all"."""
    numbers: dict[str, set[str]] = defaultdict(set)
    entries = [str(entry) for key in _EXCLUSION_KEYS for entry in as_list(settings.get(key))]
    for entry in entries:
        if re.search("vis(ion|ual)|audio|mtp", entry):
            continue
        for glob in _globs(entry[:200]):
            if numbered := re.match(r".*?layers\.([0-9]+)(.*)", glob):
                numbers[f"layers.#{numbered[2]}"].add(numbered[1])
            else:
                numbers[re.sub(r"^.*?layers\.", "layers.", glob)].add("all")
    return numbers


def _quantized_parts(settings: ConfigReader, layers: Mapping[Part, int]) -> tuple[Part, ...]:
    """A part counts as quantised unless the config excludes it in every layer."""
    exclusions = _exclusions(settings)

    def is_excluded(part: Part) -> bool:
        names = [f".layers.#.{projection}." for projection in _PROJECTIONS[part]]
        excluded: set[str] = set()
        for glob, numbers in exclusions.items():
            if any(fnmatchcase(name, f"*.{glob.strip('.')}.*") for name in names):
                excluded |= numbers
        return "all" in excluded or len(excluded) >= layers[part]

    return tuple(part for part in layers if not is_excluded(part))


def _blocks(size: object) -> tuple[int, int]:
    """A block's size along the outputs and along the inputs. One number means a square block."""
    output, *rest = [as_size(each) or 1 for each in as_list(size) or [size]]
    return output, rest[0] if rest else output


def _packed(bits: int, group: int | None) -> tuple[float, int, int]:
    """Integers packed into 32-bit words, with a 16-bit scale and a zero point for each group."""
    overhead = (16 + bits) / group if group else 0
    per_word = max(1, 32 // bits)
    return bits + overhead, per_word, group or 1


def _storage(settings: ConfigReader, method: str) -> tuple[float, int, int] | None:
    """Bits per weight, and the numbers that a shard's outputs and inputs must be multiples of. None if unknown."""
    group = as_size(settings.get("group_size", "q_group_size"))  # -1 is one scale for each output, and no group
    if method in _PACKED_INTEGERS or "awq" in method:
        if settings.get("group_size", "q_group_size") is None:
            settings.unknown.append("group_size")
        return _packed(as_size(settings.get("bits", "w_bit")) or 4, group)
    if "mxfp4" in method:  # engines pad these
        return _MXFP4_BITS, 1, 1
    if "fp4" in method:
        return 4 + 8 / (group or 16), 1, group or 16
    if "fp8" in method:
        default = 128 if "_pb" in method or "block" in method else 1
        block = settings.get("weight_block_size", "block_size") or default
        return 8, *_blocks(block)
    groups = as_mapping(settings.get("config_groups")).values()
    schemes = [ConfigReader(as_mapping(as_mapping(each).get("weights"))) for each in groups]
    found = {_scheme_storage(scheme) for scheme in schemes if scheme.size("num_bits")}
    return found.pop() if len(found) == 1 else None


def _scheme_storage(scheme: ConfigReader) -> tuple[float, int, int]:
    """Like `_storage`, for one scheme of a compressed-tensors config."""
    bits = scheme.size("num_bits") or 8
    group = as_size(scheme.get("group_size"))
    if block := scheme.get("block_structure"):
        return bits, *_blocks(block)
    if group is None:
        return bits, 1, 1
    if scheme.get("type") == "float":  # one 8-bit scale for each group
        return bits + 8 / group, 1, group
    return _packed(bits, group)


def weight_format(
    config: ConfigReader, described: Mapping[str, object], layers: Mapping[Part, int]
) -> WeightFormat | None:
    if not described:
        return None
    settings = ConfigReader({**described, **as_mapping(described.get("quantization"))}, config.unknown)
    method = str(settings.get("quant_algo", "quant_method") or "quantised").lower()
    if (storage := _storage(settings, method)) is None:
        config.unknown.append(f"block or group size for its {method} weights")
        return None
    bits, output_multiple, input_multiple = storage
    return WeightFormat(
        name=method,
        bits=bits,
        expert_bits=_MXFP4_BITS if config.get("expert_dtype") == "fp4" else bits,
        output_multiple=output_multiple,
        input_multiple=input_multiple,
        parts=_quantized_parts(settings, layers),
    )
