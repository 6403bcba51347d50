"""Pipeline parallelism: whether the job allows it, and what its first and last stages have besides blocks."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from shardplan.compiler.network import Network, called_blocks
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.probe import PipelineProbe, Probe
from shardplan.schemas.names import enclosing, generalize
from shardplan.schemas.plan.adapters import ResolvedMlpHead, ResolvedPTuning, ResolvedTokenRows
from shardplan.schemas.plan.estimates import Speed
from shardplan.schemas.plan.pipeline import Pipeline
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.sharding import Sharding

_INSTEAD = "use parallel.shard in its place"
_STAGES_KEY = "sharding.pipeline_stages"
_OR_REMOVE = "or remove it, and the compiler balances the stages"


def pipeline_probe(graph: ModelGraph) -> PipelineProbe:
    if not isinstance(graph.probe, Probe):
        return PipelineProbe(obstacle="only a language model whose miniature runs can be tested for it")
    missing = PipelineProbe(obstacle="its lock file does not say whether it can; inspect the model again")
    return graph.probe.pipeline or missing


class Ends(NamedTuple):
    """The modules and weights that run before the blocks, and after them."""

    stem: tuple[str, ...]
    tail: tuple[str, ...]

    def share(self, names: Sequence[str]) -> bool:
        """Whether both use a weight with these names."""
        return all(any(enclosing(name, end) for name in names) for end in self)


def ends_of(graph: ModelGraph, network: Network) -> Ends:
    probed = pipeline_probe(graph)
    stem, tail = list(probed.stem), list(probed.tail)
    for adapter in network.adapters:
        if isinstance(adapter, ResolvedMlpHead):
            tail += adapter.weights
        elif isinstance(adapter, ResolvedTokenRows):
            stem += (matrix.rows for matrix in adapter.matrices if matrix.role == "embedding")
            tail += (matrix.rows for matrix in adapter.matrices if matrix.role == "head")
    return Ends(tuple(stem), tuple(tail))


def pipeline_of(graph: ModelGraph, network: Network, block_counts: Sequence[int], micro_batches: int) -> Pipeline:
    """`block_counts` has the number of blocks in each stage."""
    blocks, ends = called_blocks(graph), ends_of(graph, network)
    return Pipeline(
        stages=tuple(blocks[start:stop] for start, stop in pairwise(accumulate(block_counts, initial=0))),
        stem=ends.stem,
        tail=ends.tail,
        block_results=pipeline_probe(graph).block_results,
        micro_batches=micro_batches,
    )


def miscounted_stages(sharding: Sharding, graph: ModelGraph) -> Iterator[Diagnostic]:
    """An error on any mesh, since under `auto` it would rule out every pipeline in silence."""
    asked, blocks = sharding.pipeline_stages, len(called_blocks(graph))
    if asked and sum(asked) != blocks:
        message = f"the stages have {sum(asked)} blocks, and the model has {blocks}"
        yield codes.PIPELINE_STAGES.at(_STAGES_KEY, message, f"make them add up to {blocks}, {_OR_REMOVE}")


def _stage_errors(degree: int, sharding: Sharding, blocks: int) -> Iterator[Diagnostic]:
    asked, schedule = sharding.pipeline_stages, sharding.pipeline_schedule
    fewest = 2 * degree if schedule == "interleaved" else degree
    if blocks < fewest:
        message = f"pipeline={degree} needs {fewest} stages, and the model has only {blocks} blocks"
        yield codes.PIPELINE_STAGES.at("parallel.pipeline", message, "each stage needs a block")
    if asked is None:
        return
    if len(asked) % degree:
        message = f"{len(asked)} stages cannot be shared equally among pipeline={degree}"
        yield codes.PIPELINE_STAGES.at(_STAGES_KEY, message, f"list a multiple of {degree} stages, {_OR_REMOVE}")
    elif schedule != "auto" and (schedule == "1f1b") != (len(asked) == degree):
        message = f"{len(asked)} stages on pipeline={degree} are not the schedule {schedule}"
        yield codes.PIPELINE_STAGES.at(
            _STAGES_KEY, message, "remove sharding.pipeline_schedule, which follows from them"
        )


def _adapter_errors(graph: ModelGraph, network: Network) -> Iterator[Diagnostic]:
    if any(isinstance(adapter, ResolvedPTuning) for adapter in network.adapters):
        message = "ptuning lengthens the examples inside the model, which the later stages would not know"
        yield codes.ADAPTER_LAYOUT.at("parallel.pipeline", message, _INSTEAD)
    blocks = set(called_blocks(graph))
    for weight in network.weights:
        if weight.aliases and len(users := {enclosing(name, blocks) for name in weight.names}) > 1 and any(users):
            message = f"{generalize(weight.name)} is shared with another block, which may be in another stage"
            yield codes.ADAPTER_LAYOUT.at("parallel.pipeline", message, _INSTEAD)
            return


def pipeline_errors(degree: int, sharding: Sharding, graph: ModelGraph, network: Network) -> Iterator[Diagnostic]:
    if degree == 1:
        return
    if obstacle := pipeline_probe(graph).obstacle:
        message = f"pipeline={degree} does not apply to {graph.architecture}: {obstacle}"
        yield codes.PIPELINE_UNSUPPORTED.at("parallel.pipeline", message, _INSTEAD)
        return
    yield from _stage_errors(degree, sharding, len(called_blocks(graph)))
    yield from _adapter_errors(graph, network)


def idle_pipeline(spec: Spec, ranks: int, speed: Speed) -> Iterator[Diagnostic]:
    """Warns of a step with too few micro-batches to keep every rank of the pipeline busy at any one time."""
    if speed.micro_batches >= ranks:
        return
    if spec.train.router_loss:
        hint = "lower train.router_loss.batch_size, since each of the router's batches is one micro-batch"
    elif spec.train.micro_batch_tokens != "auto":
        hint = "set train.micro_batch_tokens: auto, or give a step more examples"
    else:
        hint = "give a step more examples, or lower parallel.pipeline"
    message = (
        f"a step has fewer micro-batches ({speed.micro_batches}) than the pipeline has ranks ({ranks}), "
        f"so they wait for {speed.bubble_seconds / speed.step_seconds:.0%} of it"
    )
    yield codes.IDLE_PIPELINE.at("parallel", message, hint)
