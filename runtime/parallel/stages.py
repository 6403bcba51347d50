"""A pipeline stage: the model's own forward pass, in which only the stage's modules do any work.

No model is split by hand. Other stages' blocks pass their input on, the block before the stage returns what the rank
has received, and the pass ends with the decoder unless the stage has the head. What is sent is the output of the
stage's last block, so whatever the model does between that block and the next counts once, in the next stage.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import nn

from shardplan.runtime.compat.torch import calls_replaced, reshape_without_view
from shardplan.runtime.parallel.sequence import hidden_input, hidden_output, with_hidden_output
from shardplan.runtime.tensors import names_by_parameter, set_tensor
from shardplan.schemas.names import enclosing, parent_of
from shardplan.schemas.plan.pipeline import Pipeline

StandIns = Mapping[str, nn.Module]


def absent_weight(like: torch.Tensor, device: torch.device) -> nn.Parameter:
    """For a weight of another stage. It takes no memory, and whatever reads it becomes NaN."""
    value = torch.full((), math.nan if like.is_floating_point() else 0, dtype=like.dtype, device=device)
    return nn.Parameter(value.expand(like.shape), requires_grad=False)


def decoder_of(blocks: Sequence[str]) -> str:
    """The module whose forward pass loops over the blocks."""
    return parent_of(parent_of(blocks[-1]))


def stand_ins_for(model: nn.Module, pipeline: Pipeline, device: torch.device) -> StandIns:
    """Copies, without weights, of the modules beside the blocks that a stage passes through before the decoder ends.

    They give the model tensors of the right shapes. Take them before the model is adapted or sharded.
    """
    decoder, modules = decoder_of(pipeline.stages[-1]), dict(model.named_modules())
    names = (*pipeline.stem, *(name for name in pipeline.tail if enclosing(name, [decoder])))
    copies = {name: deepcopy(modules[name]) for name in names if name in modules}
    for copy in copies.values():
        for parameter, aliases in names_by_parameter(copy).items():
            set_tensor(copy, aliases, absent_weight(parameter, device))
        for name, buffer in list(copy.named_buffers()):
            set_tensor(copy, [name], buffer.to(device))
    return copies


class StageOutput(NamedTuple):
    hidden: torch.Tensor | None
    """For the next stage. None in the last."""
    result: Any
    """What the model returned. None in all stages but the last."""
    router_logits: tuple[torch.Tensor, ...]


class _DecoderEnded(Exception):
    pass


class _Pass:
    """One forward pass of a stage."""

    def __init__(self, received: torch.Tensor | None, block_results: int, has_head: bool) -> None:
        self._received, self._block_results, self._has_head = received, block_results, has_head
        self.hidden: torch.Tensor | None = None
        self.router_logits: tuple[torch.Tensor, ...] = ()

    def _as_a_block_returns(self, hidden: torch.Tensor) -> object:
        return (hidden, *[None] * (self._block_results - 1)) if self._block_results else hidden

    def other_block(self, *inputs: Any, **options: Any) -> object:
        return self._as_a_block_returns(hidden_input(inputs, options))

    def block_before(self, *inputs: Any, **options: Any) -> object:
        assert self._received is not None
        # Not the leaf itself, which autograd would not let a block change in place.
        return self._as_a_block_returns(reshape_without_view(self._received, tuple(self._received.shape)))

    def blank_block(self, *inputs: Any, **options: Any) -> object:
        if self.hidden is None:
            self.hidden = hidden_input(inputs, options)
        return self._as_a_block_returns(self.hidden)

    def after_last_block(self, block: nn.Module, inputs: object, output: Any) -> object:
        if self._has_head:
            return output
        self.hidden = hidden_output(output)
        # The model goes on with a copy, which it may change in place.
        return with_hidden_output(self.hidden.detach().clone(), output)

    def after_decoder(self, decoder: nn.Module, inputs: object, output: Any) -> None:
        if isinstance(output, dict) and output.get("router_logits") is not None:
            self.router_logits = tuple(each for each in output["router_logits"] if each is not None)
            output["router_logits"] = None  # the model would take its own balancing loss, even of an empty tuple
        if not self._has_head:
            raise _DecoderEnded


class Stage(nn.Module):
    """Its children are the stage's modules that have weights, so that FSDP can take it as their root."""

    def __init__(self, model: nn.Module, pipeline: Pipeline, index: int, stand_ins: StandIns) -> None:
        super().__init__()
        self.parts = nn.ModuleList()
        self._block_results, self._is_last = pipeline.block_results, index == len(pipeline.stages) - 1
        blocks = [[model.get_submodule(name) for name in stage] for stage in pipeline.stages]
        self._earlier = [block for stage in blocks[:index] for block in stage]
        self._own = blocks[index]
        self._later = [block for stage in blocks[index + 1 :] for block in stage]
        self._on_decoder = model.get_submodule(decoder_of(pipeline.stages[-1])).register_forward_hook
        self._stand_ins = {model.get_submodule(name): copy for name, copy in stand_ins.items()}
        own_ends = [name for name in stand_ins if index in pipeline.stages_using([name])]
        self._own_ends = set(map(model.get_submodule, own_ends))

    def _run(self, current: _Pass, replacements: Mapping[nn.Module, Any], call_model: Callable[[], Any]) -> Any:
        with calls_replaced(replacements), self._on_decoder(current.after_decoder), suppress(_DecoderEnded):
            return call_model()
        return None

    def forward(self, received: torch.Tensor | None, call_model: Callable[[], Any]) -> StageOutput:
        current = _Pass(received, self._block_results, has_head=self._is_last)
        replacements: dict[nn.Module, Any] = {
            **{module: copy for module, copy in self._stand_ins.items() if module not in self._own_ends},
            **dict.fromkeys((*self._earlier[:-1], *self._later), current.other_block),
            **dict.fromkeys(self._earlier[-1:], current.block_before),
        }
        with self._own[-1].register_forward_hook(current.after_last_block):
            result = self._run(current, replacements, call_model)
        return StageOutput(current.hidden, result, current.router_logits)

    @torch.no_grad()
    def blank_hidden_states(self, call_model: Callable[[], Any]) -> torch.Tensor:
        """A tensor of the shape and dtype that stages pass on. It uses no weight and no other rank."""
        current = _Pass(None, self._block_results, has_head=False)
        blocks = dict.fromkeys((*self._earlier, *self._own, *self._later), current.blank_block)
        self._run(current, {**self._stand_ins, **blocks}, call_model)
        assert current.hidden is not None
        return current.hidden
