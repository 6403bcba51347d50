"""How a checkpoint's weights are stored, from its `quantization_config`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import islice, product

from shardplan.schemas.serving.shape import Part, WeightFormat
from shardplan.serving.config import Config, as_list, as_mapping, as_size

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


def _quantized_parts(settings: Config, layers: Mapping[Part, int]) -> tuple[Part, ...]:
    """A part is exempt only if every layer of it is."""
    numbers: dict[str, set[str]] = defaultdict(set)
    for entry in (str(entry) for key in _EXCLUSION_KEYS for entry in as_list(settings.get(key))):
        for glob in () if re.search("vis(ion|ual)|audio|mtp", entry) else _globs(entry[:200]):
            numbered = re.match(r".*?layers\.([0-9]+)(.*)", glob)
            if numbered:
                numbers[f"layers.#{numbered[2]}"].add(numbered[1])
            else:
                numbers[re.sub(r"^.*?layers\.", "layers.", glob)].add("all")

    def is_exempt(part: Part) -> bool:
        names = [f".layers.#.{projection}." for projection in _PROJECTIONS[part]]
        matching = (
            found
            for glob, found in numbers.items()
            if any(fnmatchcase(name, f"*.{glob.strip('.')}.*") for name in names)
        )
        exempt = set().union(*matching)
        return "all" in exempt or len(exempt) >= layers[part]

    return tuple(part for part in layers if not is_exempt(part))


def _blocks(size: object) -> tuple[int, int]:
    output, *rest = [as_size(each) or 1 for each in as_list(size) or [size]]
    return output, rest[0] if rest else output


def _packed(bits: int, group: int | None) -> tuple[float, int, int]:
    """Integers packed into 32-bit words, with a 16-bit scale and a zero point for each group."""
    return bits + ((16 + bits) / group if group else 0), max(1, 32 // bits), group or 1


def _storage(settings: Config, method: str) -> tuple[float, int, int] | None:
    """Bits for a weight, and what slices of outputs and of inputs must be multiples of."""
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
        block = settings.get("weight_block_size", "block_size") or (128 if "_pb" in method or "block" in method else 1)
        return 8, *_blocks(block)
    groups = as_mapping(settings.get("config_groups")).values()
    schemes = [Config(as_mapping(as_mapping(each).get("weights"))) for each in groups]
    found = {_scheme_storage(scheme) for scheme in schemes if scheme.size("num_bits")}
    return found.pop() if len(found) == 1 else None


def _scheme_storage(scheme: Config) -> tuple[float, int, int]:
    bits, group = scheme.size("num_bits") or 8, as_size(scheme.get("group_size"))
    if block := scheme.get("block_structure"):
        return bits, *_blocks(block)
    if group is None:
        return bits, 1, 1
    return (bits + 8 / group, 1, group) if scheme.get("type") == "float" else _packed(bits, group)


def weight_format(config: Config, described: Mapping[str, object], layers: Mapping[Part, int]) -> WeightFormat | None:
    if not described:
        return None
    settings = Config({**described, **as_mapping(described.get("quantization"))}, config.unknown)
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
