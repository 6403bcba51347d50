"""Records which of a model's weights a checkpoint stores in bitsandbytes' 4 bits."""

from collections.abc import Collection, Iterator

from transformers import PreTrainedModel

from shardplan.files.four_bit_headers import METHOD, four_bit_settings
from shardplan.models.sources import ModelFiles
from shardplan.runtime.compat.bitsandbytes import layers_that_transformers_quantizes
from shardplan.runtime.compat.transformers import find_recipes
from shardplan.runtime.tensors import parameters_by_name
from shardplan.runtime.weights.pretrained import joining_of
from shardplan.schemas.graph import FourBit, Quantization
from shardplan.schemas.plan.packing import VALUES_PER_SCALE


def _as_the_files_say(model: PreTrainedModel, keys: Collection[str]) -> Iterator[str]:
    """The weights that are made of whole stored blocks: matrices, and experts that are stored one by one."""
    parameters = parameters_by_name(model)
    for name, recipe in find_recipes(model, keys, parameters.keys()).items():
        shape = parameters[name].shape
        if recipe.converter is None and len(shape) == 2:
            yield name
        elif recipe.stacks_experts and len(shape) == 3:
            patterns = recipe.converter.source_patterns if recipe.converter else ()
            has_all = [len(stored) for stored in recipe.keys.values()] == [shape[0]] * len(patterns)
            has_whole_blocks = shape[1] * shape[2] % (len(patterns) * VALUES_PER_SCALE) == 0
            if has_all and has_whole_blocks and joining_of(model, recipe, name, dims=2)[1] == 0:
                yield name


def four_bit_quantization(model: PreTrainedModel, files: ModelFiles) -> Quantization | None:
    """None for any other checkpoint. Without weight files, the config says which layers to expect in 4 bits."""
    settings = four_bit_settings(files.config)
    if settings is None or settings.get("bnb_4bit_quant_type", "fp4") not in ("nf4", "fp4"):
        return None
    if files.four_bit_keys is None:
        layers = layers_that_transformers_quantizes(model, settings.get("llm_int8_skip_modules"))
        weights = [f"{name}.weight" for name in layers]
    else:
        weights = list(_as_the_files_say(model, files.four_bit_keys))
    four_bit = FourBit(
        values=settings.get("bnb_4bit_quant_type", "fp4"),
        double_quantized=bool(settings.get("bnb_4bit_use_double_quant")),
        weights=tuple(weights),
    )
    return Quantization(method=METHOD, four_bit=four_bit)
