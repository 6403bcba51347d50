"""A plan as tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from shardplan.compiler.identity import digest
from shardplan.compiler.wording import duration, gib
from shardplan.reports.axes import context_table, ranks_at, schedule_rows, span, stages_table
from shardplan.reports.tables import Table
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.graph.sources import HubSource, Source
from shardplan.schemas.names import generalize, lineage, parent_of
from shardplan.schemas.plan import Plan, PlannedCluster, PlannedPhase, PlannedServing, ServingPlan
from shardplan.schemas.plan.adapters import qlora_in, token_rows_in, tunes_whole_model
from shardplan.schemas.plan.layout import PlannedParameter, ShardedUnit, Unit
from shardplan.schemas.plan.training import PlannedData
from shardplan.schemas.precision import DTYPE_BYTES

MESH, MEMORY = "Mesh", "Peak memory per device"
NODES_SHOWN = 4


def _source(source: Source) -> str:
    return f"{source.id} at {source.revision[:12]}" if isinstance(source, HubSource) else source.path


def _cluster(cluster: PlannedCluster) -> str:
    noun = "nodes" if cluster.nodes > 1 else "node"
    return f"{cluster.nodes} {noun} of {cluster.devices_per_node} x {cluster.device}"


def _flattened(prefix: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(f"{prefix}.{key}" if prefix else key, inner)
    elif value is not None:
        yield prefix, str(value)


def _data(data: PlannedData) -> Iterator[tuple[str, str]]:
    named = data.path or ("sources mixed by weight" if data.weights else "sources joined")
    yield "data", f"{named}, {'shuffled' if data.shuffle else 'in order'}"
    options = data.model_dump(mode="json", exclude={"path", "shuffle"}, exclude_defaults=True)
    options["sources"] = {str(index): source for index, source in enumerate(options.get("sources", ()))}
    yield from _flattened("data", options)


def _job(plan: Plan) -> Table:
    summary = plan.summary
    rows = [
        ("model", f"{plan.model.architecture}, {plan.model.init}, from {_source(plan.model.source)}"),
        ("parameters", f"{summary.base_parameters:,}"),
        ("trained", f"{summary.trainable_parameters:,}"),
        ("cluster", _cluster(plan.cluster)),
        *([("compute capability", plan.cluster.compute_capability)] if plan.cluster.compute_capability else []),
        ("precision", plan.precision),
        *_flattened("objective", plan.objective.model_dump()),
        *(_data(plan.data) if plan.data else [("data", "none")]),
        ("output", plan.output or "none"),
        ("job id", plan.job_id[:12]),
    ]
    return Table("Job", (), rows)


def _tokenizer(plan: Plan) -> Table:
    tokenizer, request = plan.tokenizer, plan.tokenizer_request
    rows = list(_flattened("", request.settings.model_dump(mode="json", exclude_defaults=True))) if request else []
    if tokenizer:
        rows.append(("tokens", f"{tokenizer.size:,}"))
        rows.append(("stop ids", ", ".join(map(str, tokenizer.stop_ids)) or "none"))
        for template in tokenizer.templates:
            ending = f"a turn ends with {template.probe.text_ending.stop}" if template.probe else template.problem
            rows.append((f"{template.name} chat template", f"#{digest(template.text)[:12]}; {ending}"))
        rows += [("date", tokenizer.date)] if tokenizer.date else []
    return Table("Tokenizer", (), rows)


def _mesh(plan: Plan) -> Table:
    mesh, axes = plan.layout.mesh, plan.layout.mesh.used_axes
    nodes, per_node = plan.cluster.nodes, plan.cluster.devices_per_node
    rows = [("size", str(mesh.devices), *(str(mesh.size(axis)) for axis in axes))]
    for node in range(min(nodes, NODES_SHOWN)):
        ranks = range(node * per_node, (node + 1) * per_node)
        coordinates = [mesh.coordinates(rank) for rank in ranks]
        spans = [span([each[axis] for each in coordinates]) for axis in axes]
        rows.append((f"node {node}", span(ranks), *spans))
    note = f"and {nodes - NODES_SHOWN} more nodes" if nodes > NODES_SHOWN else ""
    return Table(MESH, ("", "ranks", *axes), rows, note)


def _stays_gathered(unit: Unit) -> str:
    if not isinstance(unit, ShardedUnit) or unit.defer_reduction:
        return "the whole step"
    return "each pass" if unit.reshard_after_forward else "each micro-batch"


def _units(plan: Plan) -> Table:
    layout, checkpointed = plan.layout, {*plan.layout.checkpointed, *plan.layout.selectively_checkpointed}
    sizes: Counter[str | None] = Counter()
    for parameter in layout.parameters:
        sizes[parameter.unit] += parameter.elements * DTYPE_BYTES[parameter.compute_dtype]
    alike: dict[tuple[str, ...], list[Unit]] = defaultdict(list)
    for unit in layout.units:
        alike[generalize(unit.name), unit.kind, " x ".join(unit.axes), _stays_gathered(unit)].append(unit)
    rows = []
    for (name, kind, axes, gathered_for), units in alike.items():
        if size := max(sizes[unit.name] for unit in units):
            checkpointed_count = sum(unit.name in checkpointed for unit in units)
            rows.append((name, str(len(units)), gib(size), kind, axes, gathered_for, str(checkpointed_count)))
    columns = ("unit", "count", "whole size", "kind", "over", "gathered for", "checkpointed")
    note = f"{gib(sizes[None])} of weights are in no unit" if sizes[None] else ""
    return Table("Units", columns, rows, note)


def peak_parts(plan: Plan) -> list[tuple[str, int]]:
    """The bytes of each kind of tensor at the peak. Their sum is the peak."""
    memory = plan.memory
    return [
        ("parameters", memory.parameter_bytes),
        ("optimizer state", memory.optimizer_bytes),
        ("gradients", memory.at_peak.gradient_bytes),
        ("gathered units and buffers", memory.at_peak.buffer_bytes),
        ("activations", memory.at_peak.activation_bytes),
    ]


def _memory(plan: Plan) -> Table:
    memory, limit, host = plan.memory, plan.cluster.memory_bytes, plan.memory.host
    host_limit = plan.cluster.host_memory_bytes
    rows = [
        ("needed", gib(memory.needed_bytes) + (f" of {gib(limit)}" if limit else "")),
        *((name, gib(size)) for name, size in peak_parts(plan)),
        ("peak", f"{gib(memory.peak_bytes)}, in {memory.at_peak.when}"),
        ("peak of the export", gib(memory.export_peak_bytes)),
        ("headroom", gib(memory.headroom_bytes)),
        ("host, each node", gib(plan.host_bytes) + (f" of {gib(host_limit)}" if host_limit else "")),
        ("host, in passing", f"{gib(host.load_bytes)} to load, {gib(host.export_bytes)} to export"),
    ]
    if plan.layout.pipeline:
        rows.insert(1, ("on ranks", ranks_at(memory.pipeline_rank, plan.layout.mesh)))
    if host.offload_bytes:
        rows.append(("host, offloaded", gib(host.offload_bytes)))
    if host.activation_bytes:
        rows.append(("host, activations", gib(host.activation_bytes)))
    note = "" if memory.traced else "activations are a guess: the model could not be traced"
    return Table(MEMORY, (), rows, note)


def _step(plan: Plan) -> Table:
    speed, forward = plan.speed, plan.forward
    kernels = f"{forward.batching} examples, {forward.attention} attention"
    if forward.loss:
        kernels += f", {forward.loss.kind} loss"
    if forward.expert_matmul == "looped":
        kernels += ", one matmul for each expert"
    if plan.fp8_layers:
        kernels += f", {len(plan.fp8_layers)} layers in fp8"
    unit = "latent positions" if isinstance(plan.model.family, DiffusionUNet) else "tokens"
    rows = [
        ("micro-batches", f"{speed.micro_batches} of at most {plan.micro_batch_tokens} {unit}"),
        *schedule_rows(plan),
        ("checkpointed blocks", str(len(plan.layout.checkpointed))),
    ]
    if selective := plan.layout.selectively_checkpointed:
        rows.append(("selectively checkpointed blocks", str(len(selective))))
    if offloaded := plan.layout.by_stage(plan.layout.offloaded):
        rows.append(("blocks with offloaded activations", str(sum(len(blocks) - 1 for blocks in offloaded))))
    if plan.layout.compile_from_tokens == 0:
        rows.append(("compiled blocks", str(len(plan.layout.compiled))))
    rows += [
        ("forward", kernels),
        ("predicted time", f"{duration(speed.step_seconds)}, of which compute is {duration(speed.compute_seconds)}"),
    ]
    return Table("Step", (), rows, f"for {plan.training.unit} of {plan.training.max_length} {unit}")


def _fallbacks(plan: Plan) -> Table:
    def cost(extra_bytes: int) -> str:
        if not extra_bytes:
            return "none"
        fits = plan.memory.needed_bytes + extra_bytes <= (plan.cluster.memory_bytes or 0)
        return gib(extra_bytes) if fits else f"{gib(extra_bytes)}, so the run would stop"

    rows = [(each.kernel, each.instead, cost(each.extra_bytes)) for each in plan.device_checks.fallbacks]
    return Table("Fast kernels", ("kernel", "if it fails on the device", "more memory"), rows)


def _traffic(plan: Plan) -> Table:
    rows = [
        (
            f"{each.collective} over {each.axis}",
            f"{each.calls:,}",
            gib(each.sent_bytes),
            "between nodes" if each.crosses_nodes else "inside a node",
            duration(each.seconds),
        )
        for each in plan.speed.traffic
    ]
    note = "the mean of the pipeline's ranks" if plan.layout.pipeline else ""
    return Table("Traffic in a step", ("collective", "calls", "sent by a rank", "where", "time"), rows, note)


def _adapters(plan: Plan) -> Table:
    dumps = (adapter.model_dump(mode="json") for adapter in plan.adapters)
    rows = [
        (f"{dump['scheme']}.{key}", f"{len(value)} listed" if isinstance(value, list) else str(value))
        for dump in dumps
        for key, value in dump.items()
        if value and key != "scheme"
    ]
    return Table("Adapters", (), rows)


def _coverage(plan: Plan) -> Table:
    new = [each for each in plan.layout.parameters if each.origin.base_name is None]
    names = {each.name for each in new}
    names |= {alias for tie in plan.layout.ties if tie[0] in names for alias in tie}
    adapted = {ancestor for name in names for ancestor in lineage(name)}
    token_rows = token_rows_in(plan.adapters)
    with_token_rows = {generalize(matrix.base_name) for matrix in token_rows.matrices} if token_rows else set()
    alike: dict[str, list[PlannedParameter]] = defaultdict(list)
    is_partly_trained = not tunes_whole_model(plan.adapters)
    for parameter in plan.layout.parameters:
        is_matrix = len(parameter.unpacked or parameter.shape) > 1
        if is_partly_trained and parameter.origin.base_name and (is_matrix or parameter.trainable):
            alike[generalize(parameter.origin.base_name)].append(parameter)
    rows, qlora = [], qlora_in(plan.adapters)
    for name, parameters in alike.items():
        covered = sum(each.trainable or parent_of(str(each.origin.base_name)) in adapted for each in parameters)
        dtypes = {qlora.quantized_as if qlora and each.unpacked else each.dtype for each in parameters}
        extent = "token rows" if name in with_token_rows and not covered else f"{covered} of {len(parameters)}"
        rows.append((name, extent, "/".join(sorted(dtypes))))
    return Table("Adapter coverage", ("base weight", "adapted", "stored as"), rows)


def _phase(name: str, phase: PlannedPhase) -> tuple[str, ...]:
    capacity = phase.capacity
    how = "the fewest GPUs that serve the load" if phase.is_auto else "the spec"
    weights = gib(capacity.weight_bytes) if capacity else "unknown"
    tokens = f"{capacity.tokens:,}" if capacity and capacity.tokens is not None else "unknown"
    rate = capacity and (capacity.prefill_rate if name == "prefill" else capacity.decode_rate)
    return name, phase.mapping.label, weights, tokens, f"{rate:,}" if rate else "unknown", how


def _serving(serving: PlannedServing) -> Iterator[Table]:
    needs = serving.model_dump(exclude={"cluster", "prefill", "decode", "shape", "engine_args", "adapter"})
    arguments = [("engine_args", " ".join(serving.engine_args))] if serving.engine_args else []
    yield Table("Serving", (), [("cluster", _cluster(serving.cluster)), *_flattened("", needs), *arguments])
    columns = ("phase", "mapping", "weights on a GPU", "cached tokens", "tokens/s at most", "chosen by")
    yield Table("Serving mappings", columns, [_phase("prefill", serving.prefill), _phase("decode", serving.decode)])


def tables_of(plan: Plan | ServingPlan) -> list[Table]:
    if isinstance(plan, ServingPlan):
        tables = [Table("Job", (), [("model", _source(plan.source))])]
    else:
        decisions = [(each.subject, each.choice, each.reason) for each in plan.decisions]
        tables = [
            *(
                build(plan)
                for build in (
                    _job,
                    _tokenizer,
                    _mesh,
                    context_table,
                    stages_table,
                    _memory,
                    _units,
                    _step,
                    _fallbacks,
                    _traffic,
                    _adapters,
                    _coverage,
                )
            ),
            Table("Automatic choices", ("subject", "choice", "reason"), decisions),
            Table("Training", (), list(_flattened("", plan.training.model_dump(mode="json")))),
        ]
    tables += _serving(plan.serving) if plan.serving else ()
    tables.append(
        Table("Diagnostics", (), [(f"{each.severity}[{each.code}]", each.message) for each in plan.diagnostics])
    )
    return [table for table in tables if table.rows]
