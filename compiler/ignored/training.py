"""The keys of `train` and `data` that the plan goes without."""

from collections.abc import Iterator

from shardplan.compiler.ignored.wording import cannot_honour, without_effect
from shardplan.compiler.job import Job, micro_batches_of
from shardplan.compiler.passes.optimizer import decaying_weights
from shardplan.compiler.search.choices import Choice
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.plan.training import Steps
from shardplan.schemas.spec.data import Columns, Data


def _micro_batch_tokens(choice: Choice, budget: int) -> Iterator[Diagnostic]:
    job, path = choice.job, "train.micro_batch_tokens"
    length = job.training.example_tokens
    if job.training.router_loss:
        reason = "each batch that the router's loss balances is one micro-batch"
        tokens = micro_batches_of(job, choice.layout.mesh, budget).tokens
        if tokens > budget:
            hint = "remove it. train.router_loss.batch_size limits the micro-batch"
            yield cannot_honour(path, f"{reason}, of up to {tokens} tokens a rank", hint)
        else:
            yield without_effect(path, reason)
    elif budget < length:
        message = f"an example is never split, so a micro-batch may have up to {length} tokens"
        yield codes.SMALL_MICRO_BATCH.at(path, message, f"set it to {length}, or use shorter examples")
    elif budget > length and job.forward.batching == "single":
        yield without_effect(path, "this model runs one example at a time")


def _router_batch(job: Job) -> Iterator[Diagnostic]:
    router, training = job.spec.train.router_loss, job.training
    if router and router.batch_size and training.batch_size and router.batch_size > training.batch_size:
        reason = f"routing is balanced within a step, which has {training.batch_size} examples"
        yield cannot_honour("train.router_loss.batch_size", reason, "remove it, or raise train.batch_size")


def _intervals(job: Job) -> Iterator[Diagnostic]:
    training = job.training
    for key, every in (("checkpoint_every", training.checkpoint_every), ("eval_every", training.eval_every)):
        if isinstance(training.length, Steps) and isinstance(every, int) and every > training.length.steps:
            yield without_effect(f"train.{key}", f"the run ends at step {training.length.steps}")


def _sources(data: Data) -> Iterator[Diagnostic]:
    sources = data.sources or ()
    if len(sources) == 1 and sources[0].weight is not None:
        yield without_effect("data.sources.0.weight", "there is no other source")
    may_serve_evaluation = data.eval is not None and not data.eval.is_held_out and data.eval.columns is None
    if data.columns != Columns() and sources and all(each.columns for each in sources) and not may_serve_evaluation:
        yield without_effect("data.columns", "every source has its own")


def ignored_training(choice: Choice) -> Iterator[Diagnostic]:
    job, layout = choice.job, choice.layout
    train, graph = job.spec.train, job.placing.graph
    no_blocks = f"it applies to repeated blocks, and {graph.architecture} has none"
    is_recomputed = layout.checkpointed or layout.selectively_checkpointed
    if train.activation_checkpointing in (True, "selective") and not is_recomputed:
        yield cannot_honour("train.activation_checkpointing", no_blocks)
    if train.activation_offload is True and not layout.offloaded:
        reason = "the last block's activations stay, and there is no other" if graph.blocks else no_blocks
        yield cannot_honour("train.activation_offload", reason)
    elif train.activation_offload is True and job.cluster.gpu is None:
        message = "train.activation_offload saves no memory: a CPU's tensors are in host memory already"
        yield codes.OPTION_WITHOUT_EFFECT.at(
            "train.activation_offload", message, "the copies only take time; remove it"
        )
    if train.compile is True and not layout.compiled:
        yield cannot_honour("train.compile", no_blocks)
    if train.micro_batch_tokens != "auto":
        yield from _micro_batch_tokens(choice, train.micro_batch_tokens)
    if train.optimizer.weight_decay and not decaying_weights(job.placing.network, graph):
        yield cannot_honour("train.optimizer.weight_decay", "only matrices decay, and this job trains none")
    yield from _router_batch(job)
    yield from _intervals(job)
    if job.spec.data:
        yield from _sources(job.spec.data)
