"""Precision: the dtypes that each value of a spec's `precision` stands for."""

from typing import Literal

from shardplan.schemas.base import Frozen

DType = Literal["fp32", "bf16"]
StoredType = Literal[DType, "uint8"]
DTYPE_BYTES: dict[StoredType, int] = {"fp32": 4, "bf16": 2, "uint8": 1}

MatmulType = Literal[DType, "fp8"]
Precision = Literal["fp32", "bf16", "fp8"]


class PrecisionPolicy(Frozen):
    storage: DType
    """Of trained weights, their gradients and their optimizer state. Frozen weights are stored as `compute`."""
    compute: DType
    """Of activations, and of weights while they are used."""
    reduction: DType
    """Of gradients while they are summed over ranks and micro-batches."""
    matmul: MatmulType
    """Of the operands of matrix multiplications. fp8 is only for the layers that the plan lists."""


POLICIES: dict[Precision, PrecisionPolicy] = {
    "fp32": PrecisionPolicy(storage="fp32", compute="fp32", reduction="fp32", matmul="fp32"),
    "bf16": PrecisionPolicy(storage="fp32", compute="bf16", reduction="fp32", matmul="bf16"),
    "fp8": PrecisionPolicy(storage="fp32", compute="bf16", reduction="fp32", matmul="fp8"),
}


def policy_of(precision: Precision, master_weights: bool) -> PrecisionPolicy:
    """Without master weights, trained weights are stored as they are used."""
    policy = POLICIES[precision]
    return policy if master_weights else PrecisionPolicy(**policy.fields_except("storage"), storage=policy.compute)
