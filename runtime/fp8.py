"""Makes linear layers multiply in fp8, through torchao. Their weights stay as they are, and are cast on each use."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import cast

from torch import nn

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError

# Each token has its own scale, and weight gradients are taken in bf16. With a scale for a whole micro-batch, the
# layout would change the result.
_RECIPE = "rowwise_with_gw_hp"


def _pattern(emulate: bool) -> nn.Module:
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        hint = "pip install 'shardplan[fp8]'"
        raise ShardplanError(codes.MISSING_EXTRA.at("precision", "fp8 needs torchao", hint)) from None
    config = replace(Float8LinearConfig.from_recipe_name(_RECIPE), emulate=emulate)
    converted: nn.Module = convert_to_float8_training(nn.Linear(1, 1, device="meta"), config=config)
    return converted


@cache
def _fp8_class(own: type, fp8: type) -> type:
    """A model's own kind of linear layer keeps its code."""
    return fp8 if own is nn.Linear else type(own.__name__, (own, fp8), {})


def multiply_in_fp8(layers: Iterable[nn.Module], emulate: bool) -> None:
    """In place, so that the layers keep their hooks."""
    layers = list(layers)
    if not layers:
        return
    pattern = _pattern(emulate)
    for layer in layers:
        layer.__class__ = _fp8_class(cast(type, type(layer)), cast(type, type(pattern)))
        vars(layer).update({name: value for name, value in vars(pattern).items() if name not in vars(layer)})
