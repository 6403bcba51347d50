"""Two steps of a plan as one of its ranks would run them, on fake tensors and a fake process group."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from shardplan.data.examples import Example, StepBatch
from shardplan.data.preferences import batch_of, sample_preference
from shardplan.models.tracing.cuda_kernels import cuda_kernels
from shardplan.models.tracing.fake_tensors import dry_run
from shardplan.models.tracing.fla_kernels import fla_kernels
from shardplan.models.tracing.live_bytes import LiveBytes
from shardplan.runtime import activation_offload
from shardplan.runtime.apply import parallelize
from shardplan.runtime.building.language_model import build_language_model
from shardplan.runtime.compat.torch import fake_ranks, local
from shardplan.runtime.optimizers import muon
from shardplan.runtime.parallel.ranks import ranks_on
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.weights.loading import fill_parameters
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.mesh import Axis
from shardplan.schemas.objectives import Kto, OnPreferences, Scoring
from shardplan.schemas.optimizers import PIECE_ELEMENTS
from shardplan.schemas.plan import Backend, Plan, PlannedModel
from shardplan.schemas.plan.estimates import LEAST_PADDED_FILL, OFFLOAD_PAGE_BYTES
from shardplan.schemas.plan.layout import Layout, PlannedParameter
from shardplan.schemas.plan.pipeline import ROUNDS_TO_FILL, PipelineSchedule
from shardplan.training.kernels.example_attention import steady_sdpa
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients

# The first, a middle and the last micro-batch differ in their memory use; more would only repeat the middle one.
_MOST_MICRO_BATCHES = 3


def _micro_batches_to_run(plan: Plan) -> int:
    """A pipeline needs enough to be full while each stage already has gradients."""
    pipeline, ranks = plan.layout.pipeline, plan.layout.mesh.pipeline
    if pipeline is None:
        return _MOST_MICRO_BATCHES
    is_interleaved = len(pipeline.stages) > ranks
    # With fewer than `pipeline.micro_batches`, the step would be split into smaller ones.
    return max(ROUNDS_TO_FILL * ranks if is_interleaved else ranks + 1, pipeline.micro_batches)


def _longest_examples(plan: Plan, most_micro_batches: int) -> list[int]:
    training = plan.training
    data_ranks = plan.layout.mesh.data_ranks
    in_step = ceil_div(training.step_tokens, training.example_tokens)
    if training.router_loss:
        each_round = training.router_loss.batch_size or in_step
    elif plan.forward.batching == "single":
        each_round = data_ranks
    else:
        each_round = data_ranks * max(plan.micro_batch_tokens // training.example_tokens, 1)
    return [training.example_tokens] * min(in_step, each_round * most_micro_batches)


def _filled_micro_batches(plan: Plan, most_micro_batches: int) -> list[int]:
    """Gives every rank the most tokens that `batch_tokens` can give to one, with a shorter example to fill up."""
    training = plan.training
    data_ranks = plan.layout.mesh.data_ranks
    share = training.largest_share(data_ranks)
    at_once = share if training.router_loss else min(max(plan.micro_batch_tokens, training.example_tokens), share)
    whole, rest = divmod(at_once, training.example_tokens)
    lengths = [training.example_tokens] * whole + ([rest] if rest else [])
    return lengths * data_ranks * min(ceil_div(share, at_once), most_micro_batches)


def _batch_of(plan: Plan, lengths: list[int]) -> StepBatch[Any]:
    tokens = [(7 * place + 4) % plan.model.vocab_size for place in range(plan.training.max_length)]
    if isinstance(plan.objective, OnPreferences):
        sides = plan.training.sequences
        starts = {length: tokens[: max(length // sides, 2)] for length in set(lengths)}
        by_length = {length: sample_preference(Example(ids, ids), sides) for length, ids in starts.items()}
        preferences = [by_length[length] for length in lengths]
        return batch_of(preferences, preferences if isinstance(plan.objective, Kto) else ())
    score = 0.0 if isinstance(plan.objective, Scoring) else None
    examples = {length: Example(tokens[:length], tokens[:length], score) for length in set(lengths)}
    label_count = sum(example.label_count * lengths.count(length) for length, example in examples.items())
    return StepBatch(lengths, label_count, lambda indices: [examples[lengths[index]] for index in indices])


def largest_batch(plan: Plan, most_micro_batches: int | None = None) -> StepBatch[Any]:
    """The batch that needs the most memory: the examples are as long as they can be, and every token has a label."""
    training, most_micro_batches = plan.training, most_micro_batches or _micro_batches_to_run(plan)
    is_counted_in_examples = training.batch_size or (training.router_loss and training.router_loss.batch_size)
    if is_counted_in_examples or plan.forward.batching != "packed":
        return _batch_of(plan, _longest_examples(plan, most_micro_batches))
    return _batch_of(plan, _filled_micro_batches(plan, most_micro_batches))


def _uneven_batch(plan: Plan) -> StepBatch[Any] | None:
    """A padded step of one micro-batch takes two if the lengths differ enough. The second meets the gradients."""
    lengths, ranks = _longest_examples(plan, _MOST_MICRO_BATCHES), plan.layout.mesh.data_ranks
    is_one_batch = plan.speed.micro_batches == 1 and not plan.training.router_loss
    shorter = ceil(LEAST_PADDED_FILL * plan.training.max_length) - 1
    if plan.forward.batching != "padded" or not is_one_batch or len(lengths) <= ranks or shorter < 2:
        return None
    return _batch_of(plan, lengths[:ranks] + [shorter * plan.training.sequences] * (len(lengths) - ranks))


def peak_of_two_steps(sharded: ShardedModel) -> int:
    """A collective. This rank's peak bytes of tensors, whether they are real or fake."""
    largest = largest_batch(sharded.plan)
    objective = objective_for(sharded)
    counted = LiveBytes()
    gc.collect()
    state = (local(tensor) for _, tensor in sharded.optimizer.named_state())
    for tensor in (*map(local, sharded.parameters.values()), *sharded.module.buffers(), *state):
        counted.add(tensor)
    with counted:
        for batch in (largest, _uneven_batch(sharded.plan) or largest):
            accumulate_gradients(sharded, objective, batch)
            sharded.step()
    return counted.peak


def _as_traced(plan: Plan) -> Plan:
    """The plan without weight files, gloo's sends or `torch.compile`, which the estimate does not assume either."""
    return Plan(
        **plan.fields_except("model", "backend", "layout", "forward"),
        model=PlannedModel(**plan.model.fields_except("init"), init="random"),
        backend=Backend(**plan.backend.fields_except("collectives")),
        layout=Layout(**plan.layout.fields_except("compiled")),
        forward=plan.forward.with_fallback("unfused_loss"),
    )


@contextmanager
def _kernels_of(plan: Plan) -> Iterator[None]:
    """The tensors say that they are on a CPU, so a GPU's choices of kernel are made here."""
    if plan.cluster.gpu is None:
        yield
        return
    with (
        cuda_kernels(plan.cluster.gpu),
        fla_kernels(),
        steady_sdpa(),
        patch.dict(PIECE_ELEMENTS, cpu=PIECE_ELEMENTS["cuda"]),
        patch.object(muon, "rounded_to_bf16", lambda values: values),
    ):
        yield


def _peak_of_rank(plan: Plan, plan_folder: Path, rank: int) -> int:
    layout = plan.layout
    with fake_ranks(layout.mesh.devices, rank):
        ranks = ranks_on(layout.mesh, torch.device("cpu"))

        def fake_shard(planned: PlannedParameter) -> torch.Tensor:
            return torch.empty([len(span) for span in planned.box(layout.mesh, ranks.coordinates)])

        model, _ = build_language_model(plan, plan_folder)
        stages = parallelize(model, plan, ranks, run_tokens=0)
        with dry_run(), _kernels_of(plan):
            fill_parameters(model, layout, ranks, fake_shard)
            with patch.object(activation_offload, "new_page", wraps=activation_offload.new_page) as new_page:
                peak = peak_of_two_steps(ShardedModel(model, plan, ranks, stages))
    # A GPU's pages are on its host. The first forward pass makes them all, and so the second step has them.
    return peak - (new_page.call_count * OFFLOAD_PAGE_BYTES if plan.cluster.gpu else 0)


def ranks_to_trace(plan: Plan) -> list[int]:
    """Those that may have the highest peak. Along every axis but the pipeline's, that is the first.

    Of a pipeline: both ends, the ranks with the most weights and the most blocks in flight, and the estimate's.
    """
    layout, degree = plan.layout, plan.layout.mesh.pipeline
    if layout.pipeline is None:
        return [0]
    stages, stages_by_parameter = layout.pipeline.stages, layout.stages_by_parameter()
    elements = [0] * degree
    for parameter in layout.parameters:
        for stage in stages_by_parameter[parameter.name]:
            elements[stage % degree] += parameter.elements
    schedule = PipelineSchedule(degree, len(stages) // degree, plan.speed.micro_batches)
    in_flight = [schedule.in_flight(place) * sum(map(len, stages[place::degree])) for place in range(degree)]
    with_most = (each.index(max(each)) for each in (elements, in_flight))
    places = {0, degree - 1, *with_most, plan.memory.pipeline_rank}
    return [place * layout.mesh.stride(Axis.PIPELINE) for place in sorted(places)]


def traced_peaks(plan: Plan, plan_folder: Path) -> dict[int, int]:
    """The peak bytes of each rank that may have the highest. Needs no weights, no data and no GPU."""
    plan = _as_traced(plan)
    return {rank: _peak_of_rank(plan, plan_folder, rank) for rank in ranks_to_trace(plan)}
