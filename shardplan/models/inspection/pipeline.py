"""Finds out whether a model's blocks can be pipeline stages, by running each of a miniature's in a copy of its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardplan.models.inspection.structure import find_blocks
from shardplan.runtime.parallel.stages import Stage, absent_weight, decoder_of, stand_ins_for
from shardplan.runtime.tensors import names_by_parameter
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.probe import PipelineProbe
from shardplan.schemas.names import enclosing, generalize, lineage, parent_of
from shardplan.schemas.plan.pipeline import Pipeline

_TOLERANCE = 1e-4
_CPU = torch.device("cpu")
_NEEDS_MORE = "a block needs more than the hidden states of the one before it"


class _InseparableError(Exception):
    pass


def _record_calls(model: PreTrainedModel, arguments: Mapping[str, Any]) -> tuple[list[str], dict[str, Any], Any]:
    """The modules in the order of their calls, what each returned, and the model's output."""
    calls: list[str] = []
    results: dict[str, Any] = {}

    def record(name: str, module: nn.Module, inputs: object, result: Any) -> None:
        calls.append(name)
        results[name] = result

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        output = model(**arguments)
    return calls, results, output


def _beside_blocks(model: PreTrainedModel, blocks: Sequence[str], calls: Sequence[str]) -> Iterator[str]:
    """The outermost modules with weights that are called, and are neither in a block nor around one."""
    around = {ancestor for block in blocks for ancestor in lineage(parent_of(block))}
    if any(parent_of(name) in around for name, _ in model.named_parameters()):
        raise _InseparableError("it has weights that belong to the module around its blocks")
    called = set(calls) - around
    for name, module in model.named_modules():
        is_outermost = name in called and enclosing(parent_of(name), called) is None
        if is_outermost and name not in blocks and next(module.parameters(), None) is not None:
            yield name


def _one_stage_a_block(
    model: PreTrainedModel, blocks: Sequence[str], calls: list[str], results: Mapping[str, Any]
) -> Pipeline:
    if [name for name in calls if name in blocks] != blocks:
        raise _InseparableError("its blocks do not each run once, in order")
    before, after = calls[: calls.index(blocks[0])], calls[calls.index(blocks[-1]) :]
    stem: list[str] = []
    tail: list[str] = []
    for name in _beside_blocks(model, blocks, calls):
        if generalize(name) != name or calls.count(name) not in (before.count(name), after.count(name)):
            raise _InseparableError(f"{generalize(name)} does not run only before the blocks, or only after them")
        (stem if name in before else tail).append(name)
    result = results[blocks[0]]
    return Pipeline(
        stages=tuple((block,) for block in blocks),
        stem=tuple(stem),
        tail=tuple(tail),
        block_results=0 if torch.is_tensor(result) else len(result),
        micro_batches=1,
    )


def _copy_for(stage: int, model: PreTrainedModel, pipeline: Pipeline) -> PreTrainedModel:
    """It shares the stage's weights with the model, and lacks all others."""
    weights: dict[int, Any] = {}
    for weight, names in names_by_parameter(model).items():
        stages = pipeline.stages_using(names)
        if len(stages) > 1 and any(enclosing(name, blocks) for name in names for blocks in pipeline.stages):
            raise _InseparableError(f"its blocks share {generalize(names[0])}")
        weights[id(weight)] = weight if stage in stages else absent_weight(weight, _CPU)
    return deepcopy(model, weights)


def _in_stages(model: PreTrainedModel, pipeline: Pipeline, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    """The logits, and then each router's."""
    hidden, router_logits = None, []
    stand_ins = stand_ins_for(model, pipeline, _CPU)
    for index in range(len(pipeline.stages)):
        copy = _copy_for(index, model, pipeline)
        stage, call_model = Stage(copy, pipeline, index, stand_ins), partial(copy, **arguments)
        if hidden is not None:
            blank = stage.blank_hidden_states(call_model)
            if hidden.shape != (*arguments["input_ids"].shape, *blank.shape[2:]):
                raise _InseparableError("its blocks' hidden states do not all have one shape for each token")
        output = stage(hidden, call_model)
        hidden = output.hidden
        router_logits += output.router_logits
    return [output.result.logits, *router_logits]


def _agree(staged: Sequence[torch.Tensor], output: Any) -> bool:
    pairs = zip(staged, [output.logits, *(output.get("router_logits") or ())], strict=True)
    return all((ours - theirs).norm() <= _TOLERANCE * theirs.norm() for ours, theirs in pairs)


def _evaluates_in_stages(model: PreTrainedModel, pipeline: Pipeline, arguments: Mapping[str, Any]) -> bool:
    """Some models change every block's weights at their first call in evaluation, so the stages come first."""
    evaluated = deepcopy(model).train(False)
    try:
        staged = _in_stages(evaluated, pipeline, arguments)
    except RuntimeError:  # it wrote to another stage's weight
        return False
    return _agree(staged, evaluated(**arguments))


def _probe(model: PreTrainedModel, graph: ModelGraph, uncalled: Sequence[str], arguments: Any) -> PipelineProbe:
    blocks = find_blocks(dict(model.named_modules()), graph.towers)
    blocks = [name for name in blocks if generalize(name) not in uncalled]
    if len(blocks) < 2:
        raise _InseparableError("it does not have two repeated blocks")
    if graph.head and enclosing(graph.head, [decoder_of(blocks)]) is not None:
        raise _InseparableError("its blocks and its head run in one module")
    calls, results, output = _record_calls(model, arguments)
    pipeline = _one_stage_a_block(model, blocks, calls, results)
    if not _agree(_in_stages(model, pipeline, arguments), output):
        raise _InseparableError(_NEEDS_MORE)
    if not _evaluates_in_stages(model, pipeline, arguments):
        raise _InseparableError("in evaluation, it reaches into its blocks from outside")
    return PipelineProbe(stem=pipeline.stem, tail=pipeline.tail, block_results=pipeline.block_results)


@torch.no_grad()
def probe_pipeline(
    model: PreTrainedModel, graph: ModelGraph, uncalled: Sequence[str], row: Sequence[int], has_router_loss: bool
) -> PipelineProbe:
    arguments = {"input_ids": torch.tensor([row, row[::-1]]), "use_cache": False}
    if has_router_loss:
        arguments["output_router_logits"] = True
    try:
        return _probe(model, graph, uncalled, arguments)
    except _InseparableError as error:
        return PipelineProbe(obstacle=str(error))
    except Exception:  # a model's own code may raise anything
        return PipelineProbe(obstacle=_NEEDS_MORE)
