"""Picks the activation trace that matches a job, or guesses one for a model that could not be traced."""

from collections import Counter

from shardplan.compiler.job import Job
from shardplan.compiler.memory.sizes import FP32
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.activations import Activations, ModelTrace, Moment, SectionTrace, Term
from shardplan.schemas.graph.modules import Experts, Linear
from shardplan.schemas.names import enclosing
from shardplan.schemas.precision import DTYPE_BYTES, DType

# For each logit: the log-probability, its gradient and the logit's gradient, all in fp32.
UNCHUNKED_LOGIT_BYTES = 3 * FP32
# For the guess: besides each linear layer's input and output, a block saves the results of norms and activations.
_SAVED_PER_LINEAR = 1.5
_PEAK_OVER_SAVED = 1.3
# A kernel that was not traced stores no scores. The last of these is the most like it.
_LIKENESS_TO_FUSED = ("eager", "strips", "sdpa", "efficient", "flex", "varlen")


def _guessed(graph: ModelGraph, precision: DType) -> Activations:
    """For a model that does not run on fake tensors: every block is taken to be as wide as the widest."""
    blocks = set(graph.blocks)
    element_bytes = DTYPE_BYTES[precision]
    experts = {module.name: module.per_token for module in graph.modules if isinstance(module, Experts)}
    linears = [module for module in graph.modules if isinstance(module, Linear) and module.name != graph.head]
    values: Counter[str | None] = Counter()
    for layer in linears:
        values[enclosing(layer.name, blocks)] += layer.inputs + layer.outputs
    for parameter in graph.parameters:
        if len(parameter.shape) == 3 and (owner := enclosing(parameter.name, experts)):
            values[enclosing(owner, blocks)] += sum(parameter.shape[1:]) * experts[owner]

    def section(count: int) -> SectionTrace:
        saved_bytes = count * element_bytes * _SAVED_PER_LINEAR
        saved = (Term(part="", linear=int(saved_bytes)),)
        peak = (Term(part="", linear=int(saved_bytes * _PEAK_OVER_SAVED)),)
        return SectionTrace(saved=saved, forward=(peak,), backward=(Moment(peak, pending=0, past_experts=False),))

    hidden = min((layer.inputs for layer in linears), default=0)
    trace = ModelTrace(
        precision=precision,
        attention="sdpa",
        trained=False,
        stream=hidden * element_bytes,
        stem=section(values.pop(None, 0)),
        blocks=(section(max(values.values(), default=0)),),
        tail=section(3 * hidden),
        logit_bytes=UNCHUNKED_LOGIT_BYTES,
    )
    return Activations(tokens=1, kinds=(0,) * len(blocks), windows=(None,), traces=(trace,))


def activations_of(job: Job) -> Activations:
    return job.placing.graph.activations or _guessed(job.placing.graph, job.dtypes.compute)


def trace_of(job: Job, activations: Activations, trained: bool) -> ModelTrace:
    """The closest trace: by dtype first, then by the kernels, then by whether the weights are trained."""
    return max(
        activations.traces,
        key=lambda each: (
            each.precision == job.dtypes.compute,
            each.attention == job.forward.attention,
            each.hybrid == job.forward.hybrid,
            _LIKENESS_TO_FUSED.index(each.attention),
            each.trained == trained,
        ),
    )
