"""How an adapter's matrices are initialised."""

from typing import assert_never

from shardplan.schemas.origins import Constant, Distribution, Normal, Uniform
from shardplan.schemas.spec.adapters import Init

ZEROS, ONES = Constant(value=0), Constant(value=1)


def distribution_for(init: Init, inputs: int, outputs: int) -> Distribution:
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
