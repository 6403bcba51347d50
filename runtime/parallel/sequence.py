"""Sequence parallelism: between its sublayers, a block works on this rank's share of the tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardplan.runtime.parallel.token_shares import TokenShares
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan.layout import SequenceSplit

Change = Callable[[torch.Tensor], torch.Tensor]
Inputs = tuple[Any, ...]
Options = dict[str, Any]


def hidden_input(inputs: Inputs, options: Options) -> torch.Tensor:
    hidden: torch.Tensor = inputs[0] if inputs else options["hidden_states"]
    return hidden


def hidden_output(output: Any) -> torch.Tensor:
    hidden: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return hidden


def _with_input(hidden: torch.Tensor, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    if inputs:
        return (hidden, *inputs[1:]), options
    return inputs, {**options, "hidden_states": hidden}


def with_hidden_output(hidden: torch.Tensor, output: Any) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden


@dataclass(frozen=True)
class _Sublayer:
    """Takes and returns a share, and runs on all the tokens."""

    shares: TokenShares
    on_whole: Callable[..., Any]
    scatters: bool
    """Its last layer returns a share already."""

    def forward(self, *inputs: Any, **options: Any) -> Any:
        share = hidden_input(inputs, options)
        if not torch.compiler.is_compiling() and not self.shares.is_share(share):
            raise ValueError(
                "the blocks are split along the sequence: call the model as a whole, "
                "or set sharding.sequence_parallel: false"
            )
        inputs, options = _with_input(self.shares.gather(share, partial=self.scatters), inputs, options)
        output = self.on_whole(*inputs, **options)
        return output if self.scatters else with_hidden_output(self.shares.split(hidden_output(output)), output)


@dataclass(frozen=True)
class _ShareDropout:
    """The ranks have one seed. Each draws every rank's mask and uses its own, so that no two tokens get the same."""

    shares: TokenShares
    dropout: Change

    def forward(self, share: torch.Tensor) -> torch.Tensor:
        masks = self.dropout(share.new_ones(self.shares.ranks, *share.shape))
        return share * masks[self.shares.rank].clone()


def _split_input(shares: TokenShares, block: nn.Module, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    whole = hidden_input(inputs, options)
    shares.begin(whole)
    return _with_input(shares.split(whole), inputs, options)


def _gather_output(shares: TokenShares, block: nn.Module, inputs: Inputs, output: Any) -> Any:
    return with_hidden_output(shares.gather(hidden_output(output)), output)


def _restore_sizes_in_backward(shares: TokenShares, block: nn.Module, inputs: Inputs, output: Any) -> None:
    """A block may be recomputed after a later forward pass, of other sizes."""
    hidden, sizes = hidden_output(output), shares.sizes
    if hidden.requires_grad:
        hidden.register_hook(lambda _: setattr(shares, "sizes", sizes))


def _gather_hidden_states(shares: TokenShares, decoder: nn.Module, inputs: Inputs, output: Any) -> Any:
    """The caller who asks for each block's hidden states gets them whole."""

    def gathered(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(gathered, value))
        return shares.gather(value) if shares.is_share(value) else value

    if not isinstance(output, dict):
        return gathered(output)
    for key in ("last_hidden_state", "hidden_states"):
        if key in output:
            output[key] = gathered(output[key])
    return output


def split_along_sequence(
    model: nn.Module, split: SequenceSplit, shares: TokenShares, stages: Sequence[Sequence[str]]
) -> None:
    """`stages` has the blocks of each. Their ends are hooks, so that compiling and checkpointing see only shares."""
    for sublayer in split.sublayers:
        module = model.get_submodule(sublayer.name)
        module.forward = _Sublayer(shares, module.forward, scatters=sublayer.scattered_by is not None).forward
    for dropout in map(model.get_submodule, split.dropouts):
        dropout.forward = _ShareDropout(shares, dropout.forward).forward
    for names in stages:
        blocks = [model.get_submodule(name) for name in names]
        blocks[0].register_forward_pre_hook(partial(_split_input, shares), with_kwargs=True)
        for block in blocks:
            block.register_forward_hook(partial(_restore_sizes_in_backward, shares))
        blocks[-1].register_forward_hook(partial(_gather_output, shares))
    decoder = model.get_submodule(parent_of(parent_of(split.blocks[0])))
    decoder.register_forward_hook(partial(_gather_hidden_states, shares))
