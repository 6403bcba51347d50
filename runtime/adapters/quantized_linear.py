"""Linear layers whose weight is stored quantised."""

from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint
from transformers import Conv1D

from shardplan.runtime.adapters.packing import pack, split_packed, unpack
from shardplan.runtime.compat.torch import parameter_table
from shardplan.schemas.plan.adapters import ResolvedLora
from shardplan.schemas.plan.layout import Layout
from shardplan.schemas.plan.packing import Packing


class TensorSplit(NamedTuple):
    dim: int
    shards: int
    packing: Packing
    """Of each shard."""


class QuantizedLinear(nn.Module):
    """A mixin for linear layers. `weight` is dequantised on each use, and again for the backward pass."""

    packed: nn.Parameter
    packing: Packing
    """Of the whole matrix."""
    tensor_split: TensorSplit | None
    """If there is one, `packed` has the bytes of one shard after another."""
    rounded_to: torch.dtype
    compute_dtype: torch.dtype

    def laid_out(self, packed: torch.Tensor) -> torch.Tensor:
        """The whole matrix's bytes, as the layer holds them."""
        split = self.tensor_split
        return split_packed(packed, self.packing, split.dim, split.shards) if split else packed

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        rows = weight.T if isinstance(self, Conv1D) else weight
        return self.laid_out(pack(rows.to(self.rounded_to), self.packing))

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """The weight, or the shard of it, whose bytes these are."""
        split = self.tensor_split
        packing = split.packing if split else self.packing
        shards = unpack(packed.view(-1, packing.size), packing, self.compute_dtype)
        rows = torch.cat(shards.unbind(), split.dim) if split and len(shards) > 1 else shards[0]
        return rows.T if isinstance(self, Conv1D) else rows

    @property
    def weight(self) -> torch.Tensor:
        packed = self.packed
        if self.tensor_split is None or not isinstance(packed, DTensor):
            return self.unpack(packed)
        return DTensor.from_local(self.unpack(packed.to_local()), packed.device_mesh, [Shard(self.tensor_split.dim)])

    def _forward_with(self, parameters: dict[str, Any], hidden: torch.Tensor) -> Any:
        table = parameter_table(self)
        current = dict(table)
        table.update(parameters)
        try:
            return super().forward(hidden)
        finally:
            table.update(current)

    def forward(self, hidden: torch.Tensor) -> Any:
        if torch.compiler.is_compiling():
            return checkpoint(super().forward, hidden, use_reentrant=False, preserve_rng_state=False)
        # Tensor parallelism may have put local shards in the parameters' place, for no longer than this call.
        parameters = dict(parameter_table(self))
        return checkpoint(self._forward_with, parameters, hidden, use_reentrant=False, preserve_rng_state=False)


@cache
def _quantized_class(plain: type) -> type:
    """One class for all such layers, or each block would be compiled apart."""
    return type(f"Quantized{plain.__name__}", (QuantizedLinear, plain), {})


def _unfilled(size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)


def quantize_linear(layer: nn.Module, lora: ResolvedLora, precision: torch.dtype) -> None:
    """Turns the layer into a `QuantizedLinear`, in place. On the meta device, the packed bytes are filled in later."""
    weight = layer.get_parameter("weight").detach()
    del layer.weight
    layer.__class__ = _quantized_class(cast(type, type(layer)))
    assert isinstance(layer, QuantizedLinear)
    layer.packing = lora.linear_packing(*(weight.T if isinstance(layer, Conv1D) else weight).shape)
    layer.tensor_split = None
    layer.rounded_to = precision
    layer.compute_dtype = precision if weight.is_meta else weight.dtype
    layer.packed = _unfilled(layer.packing.size) if weight.is_meta else nn.Parameter(layer.pack(weight), False)


def split_quantized_linears(model: nn.Module, layout: Layout) -> None:
    """Gives each quantised layer that tensor parallelism will split an equal run of bytes for each rank."""
    styles = {styled.name: styled.style for styled in layout.tensor_styles}
    shards = layout.mesh.tensor
    for name, layer in model.named_modules():
        style = styles.get(name, "")
        if isinstance(layer, QuantizedLinear) and style.startswith(("colwise", "rowwise")):
            dim = 0 if style.startswith("colwise") else 1
            layer.tensor_split = TensorSplit(dim, shards, layer.packing.shard(dim, shards))
            layer.packed = _unfilled(shards * layer.tensor_split.packing.size)
