"""The private parts of torch that a dispatch mode and saved-tensor hooks need."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]
"""What packs a tensor that autograd saves, and what unpacks it."""


def saved_tensor_hooks() -> Hooks:
    """The innermost hooks that are in force, or a pair that changes nothing."""
    hooks: Hooks | None = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks or (torch.Tensor.detach, lambda tensor: tensor)


def is_wrapper(tensor_or_type: object) -> bool:
    """Whether it holds other tensors, as a DTensor does."""
    return hasattr(tensor_or_type, "__tensor_flatten__")


def unwrapped(wrapper: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], torch.Tensor]]:
    """A wrapper's parts, and a function that makes a like wrapper of such parts."""
    names, context = wrapper.__tensor_flatten__()
    kind, shape, stride = type(wrapper), wrapper.shape, wrapper.stride()

    def wrap(parts: dict[str, Any]) -> torch.Tensor:
        wrapped: torch.Tensor = kind.__tensor_unflatten__(parts, context, shape, stride)
        return wrapped

    return {name: getattr(wrapper, name) for name in names}, wrap


def _with_values(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    for place, argument in enumerate(operator._schema.arguments):
        yield argument, args[place] if place < len(args) else kwargs.get(argument.name)


def argument_named(name: str, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """None if the call does not pass it."""
    return next((value for argument, value in _with_values(operator, args, kwargs) if argument.name == name), None)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that the call may change in place."""
    if operator.namespace == "c10d":  # these collectives do not declare what they write
        return list(args)
    if not (hasattr(operator, "_schema") and operator._schema.is_mutable):
        return []
    return [value for argument, value in _with_values(operator, args, kwargs) if argument.is_write]


def efficient_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """CUDA's memory-efficient kernel: the output, and the logarithm of each softmax's denominator."""
    results = torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True, dropout)
    return results[0], results[1]
