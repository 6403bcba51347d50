"""How an adapter's matrices are drawn."""

from typing import assert_never

from shardplan.schemas.adapters import Init
from shardplan.schemas.layout import Constant, Draw, Normal, Uniform

ZEROS, ONES = Constant(value=0), Constant(value=1)


def draw_for(init: Init, inputs: int, outputs: int) -> Draw:
    match init:
        case "kaiming":
            return Uniform(low=-(inputs**-0.5), high=inputs**-0.5)
        case "xavier":
            return Normal(std=(2 / (inputs + outputs)) ** 0.5)
        case "normal":
            return Normal(std=0.2)
        case "gaussian":
            return Normal(std=1 / outputs)
        case "zero":
            return ZEROS
        case _:
            assert_never(init)
