"""`shardplan search`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, assert_never

import typer
from returns.result import Failure, Success

from shardplan.api import located, read_spec, remarks_on
from shardplan.cli.output import DeviceOption, Format, FormatOption, GpusOption, SetOption, report, with_devices
from shardplan.compiler.compile import compile_plan, resolve_job, resolver
from shardplan.compiler.job import Job
from shardplan.compiler.results import errors_of, outcome
from shardplan.compiler.search.fitting import MOST_DEVICES_TRIED, fewest_devices
from shardplan.compiler.search.listing import fastest
from shardplan.compiler.search.space import with_cluster, with_parallel
from shardplan.compiler.wording import degrees_of, duration, gib
from shardplan.files.importers.adapters import with_adapter_read
from shardplan.models.locks import load_job_lock
from shardplan.reports.axes import schedule_name, span
from shardplan.reports.diagnostics import printable
from shardplan.reports.tables import aligned
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, ShardplanError
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.estimates import Candidate
from shardplan.schemas.spec import Spec

_COLUMNS = ("", "parallel", "stages", "micro-batch", "gathered for", "memory", "step", "reason")


def _job(spec: Spec, lock: ModelLock) -> Job:
    match outcome(resolve_job(with_parallel(spec, "auto"), lock)):
        case Success(job):
            return job
        case Failure(errors):
            raise ShardplanError(*errors)
        case other:
            assert_never(other)


def _search(file: Path, overrides: Sequence[str], top: int, fewest: bool) -> tuple[Job, list[Candidate]]:
    spec, _ = with_adapter_read(read_spec(file, overrides), file.parent)
    lock = load_job_lock(spec, file.parent)
    job = _job(spec, lock)
    if fewest:
        if (cluster := fewest_devices(job, resolver(lock))) is None:
            message = f"no cluster of up to {MOST_DEVICES_TRIED} x {job.cluster.device} is enough"
            hint = "use a larger device, a shorter data.max_length or an adapter"
            raise ShardplanError(codes.DOES_NOT_FIT.at("cluster", message, hint))
        job = _job(with_cluster(spec, cluster), lock)
    if found := fastest(job, resolver(lock), top):
        return job, found
    compiled = compile_plan(job.spec, lock)
    raise ShardplanError(*(errors_of(compiled) or (_why_nothing_fits(compiled.unwrap()),)))


def _why_nothing_fits(plan: Plan) -> Diagnostic:
    """For a job that compiles all the same: its activations are a guess, or its CPU ranks have no stated limit."""
    cluster = plan.cluster
    if cluster.memory_bytes is not None or cluster.host_memory_bytes is not None:
        for found in plan.diagnostics:
            if found.code in (codes.MAY_NOT_FIT.slug, codes.HOST_MAY_NOT_FIT.slug):
                return codes.DOES_NOT_FIT.at(found.path, f"with guessed activations, {found.message}", found.hint)
    message = f"each device needs {gib(plan.memory.needed_bytes)}, more than is assumed for a CPU rank"
    return codes.DOES_NOT_FIT.at("cluster", message, "set cluster.host_memory_gib to what a node has")


def _is_sharded(candidate: Candidate) -> bool:
    return any(each.collective == "reduce_scatter" for each in candidate.speed.traffic)


def _gathered_for(candidate: Candidate) -> str:
    if not _is_sharded(candidate) or candidate.defer_reduction:
        return "the whole step"
    return "each micro-batch" if candidate.keep_gathered else "each pass"


def _stages(candidate: Candidate) -> str:
    stages = candidate.stages
    if not stages:
        return ""
    blocks = f"{span(stages)} {'blocks' if max(stages) > 1 else 'block'}"
    return f"{len(stages)} of {blocks}, {schedule_name(len(stages), candidate.parallel.pipeline)}"


def _table(found: Sequence[Candidate]) -> list[tuple[str, ...]]:
    """Without a column in which no layout has anything."""
    rows = [_row(place, each) for place, each in enumerate(found, start=1)]
    columns = [column for column in zip(_COLUMNS, *rows, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))


def _row(place: int, candidate: Candidate) -> tuple[str, ...]:
    return (
        str(place),
        degrees_of(candidate.parallel),
        _stages(candidate),
        f"{candidate.speed.micro_batches} x {candidate.micro_batch_tokens}",
        _gathered_for(candidate),
        gib(candidate.memory.needed_bytes),
        duration(candidate.speed.step_seconds),
        candidate.reason,
    )


def _show(job: Job, found: Sequence[Candidate], fewest: bool) -> None:
    cluster, best = job.cluster, found[0]
    size = f"cluster: {{nodes: {cluster.nodes}, devices_per_node: {cluster.devices_per_node}}}"
    if fewest:
        print(f"The fewest devices that will do: {best.parallel.devices}, as {size}\n")
    limit = f" of {gib(cluster.memory_bytes)}" if cluster.memory_bytes else ""
    devices = f"{cluster.nodes} x {cluster.devices_per_node} {cluster.device}{limit}"
    step = f"{job.training.batch_size} {job.training.unit} of {job.training.max_length} tokens a step"
    if job.training.batch_tokens:
        step = f"{job.training.batch_tokens} tokens a step, in {job.training.unit} of {job.training.max_length}"
    print(printable(f"{job.placing.graph.architecture} on {devices}, {step}"))
    print(*aligned(_table(found)), sep="\n")
    sharding = [f"pipeline_stages: {list(best.stages)}"] if best.stages else []
    if _is_sharded(best):
        sharding.append(f"keep_gathered: {best.keep_gathered}, defer_reduction: {best.defer_reduction}".lower())
    print("\nMemory includes headroom, and times are predictions. `parallel: auto` takes the first. To pin it:")
    print(f"  parallel: {degrees_of(best.parallel)}")
    if sharding:
        print(f"  sharding: {{{', '.join(sharding)}}}")
    if not job.training.router_loss:
        print(f"  train: {{micro_batch_tokens: {best.micro_batch_tokens}}}")


def search(
    file: Annotated[Path, typer.Argument(metavar="SPEC", help="A spec or a recipe. Its `parallel` is ignored.")],
    overrides: SetOption,
    top: Annotated[int, typer.Option(min=1, max=2**20, help="How many layouts to show.")] = 5,
    fewest: Annotated[bool, typer.Option("--fewest", help="Use the fewest devices on which the job fits.")] = False,
    output_format: FormatOption = Format.TEXT,
    gpus: GpusOption = None,
    device: DeviceOption = None,
) -> None:
    """Rank the layouts that fit by their predicted step time. Exits with 1 if none fits."""
    overrides = with_devices(overrides, gpus, device)
    errors: Diagnostics = ()
    try:
        job, found = _search(file, overrides, top, fewest)
        report(remarks_on(file, overrides))
    except ShardplanError as error:
        job, found, errors = None, [], located(file, error.diagnostics, overrides)
    if output_format == Format.JSON:
        answer = {
            "ok": not errors,
            "cluster": job and job.cluster.model_dump(mode="json"),
            "layouts": [each.model_dump(mode="json") for each in found],
            "diagnostics": [each.model_dump() for each in errors],
        }
        print(json.dumps(answer, indent=2))
    elif job is not None:
        _show(job, found, fewest)
    else:
        report(errors)
    raise typer.Exit(1 if errors else 0)
