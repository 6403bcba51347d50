"""x"""

from typing import Literal

DType = Literal["fp32", "bf16"]
StoredType = Literal[DType, "uint8"]
DTYPE_BYTES: dict[StoredType, int] = {"fp32": 4, "bf16": 2, "uint8": 1}
