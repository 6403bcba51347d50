"""What a GPU can run, which follows from its maker and its compute capability."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator

from shardplan.schemas.precision import MatmulType

Maker = Literal["nvidia", "amd"]
FlashVersion = Literal["FA3", "FA4"]


_DOTTED = re.compile(r"(1?[0-9])(?:\.([0-9]))?")
_AS_IN_SM = re.compile(r"(?:sm_?)?(1?[0-9])([0-9])")
_AMD = re.compile(r"gfx[0-9]{2,3}[0-9a-f]")
_OLDEST_MAJOR = 3


def _in_usual_form(value: object) -> str:
    """YAML reads 8.6 as a number, and people also write it as 86 or sm_86."""
    text = str(value).lower()
    if _AMD.fullmatch(text):
        return text
    number = text.removesuffix("a")  # as in sm_90a
    found = _DOTTED.fullmatch(number) or _AS_IN_SM.fullmatch(number)
    if found is None or int(found[1]) < _OLDEST_MAJOR:
        raise ValueError("should be NVIDIA's number, as in 8.6, or AMD's architecture, as in gfx942")
    return f"{found[1]}.{found[2] or 0}"


ComputeCapability = Annotated[str, BeforeValidator(_in_usual_form, json_schema_input_type=str | float)]
"""NVIDIA's, as in 8.6, or the name of an AMD architecture, as in gfx942."""


# torch has flash attention, and Triton has fast kernels, for the same cards that have bf16.
_AMD_WITH_BF16 = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
_AMD_WITH_FP8 = ("gfx94", "gfx95", "gfx12")
# FlashAttention 4 also runs on 9.0, but is reported to hang there under `torch.compile`.
_FLASH_VERSIONS: dict[int, FlashVersion] = {9: "FA3", 10: "FA4"}


@dataclass(frozen=True)
class GpuFeatures:
    maker: Maker
    bf16: bool
    fp8: bool
    flash_version: FlashVersion | None = None
    """The FlashAttention that is faster here than the second, which torch includes."""

    @classmethod
    def of(cls, capability: str) -> "GpuFeatures":
        if capability.startswith("gfx"):
            return cls("amd", capability.startswith(_AMD_WITH_BF16), capability.startswith(_AMD_WITH_FP8))
        major, minor = map(int, capability.split("."))
        return cls("nvidia", bf16=major >= 8, fp8=(major, minor) >= (8, 9), flash_version=_FLASH_VERSIONS.get(major))

    @property
    def fast_kernels(self) -> bool:
        """Flash attention, grouped matmuls and Triton."""
        return self.bf16

    def has(self, matmul: MatmulType) -> bool:
        return {"fp32": True, "bf16": self.bf16, "fp8": self.fp8}[matmul]
