"""How a plan shares out a row's tokens and the model's blocks, as tables."""

from collections.abc import Sequence

from shardplan.reports.tables import Table
from shardplan.schemas.mesh import Axis, Mesh
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.context import TokenSplit
from shardplan.schemas.plan.pipeline import PipelineSchedule


def span(values: Sequence[int]) -> str:
    low, high = min(values), max(values)
    return str(low) if low == high else f"{low}-{high}"


def ranks_at(place: int, mesh: Mesh) -> str:
    """The ranks at one place along the pipeline axis. They are consecutive, since it is the outermost."""
    stride = mesh.stride(Axis.PIPELINE)
    return span((place * stride, (place + 1) * stride - 1))


def schedule_name(stages: int, degree: int) -> str:
    """As `sharding.pipeline_schedule` has it."""
    return "1f1b" if stages == degree else "interleaved"


def context_table(plan: Plan) -> Table:
    degree = plan.layout.mesh.context
    if degree == 1:
        return Table("Context", (), [])
    share = TokenSplit(plan.micro_batch_tokens, degree).width
    rows = [("outside attention", f"a rank has up to {share} of a micro-batch's {plan.micro_batch_tokens} tokens")]
    shapes = plan.device_checks.attention_shapes
    heads = dict.fromkeys(f"{each.heads} query and {each.kv_heads} key/value heads" for each in shapes)
    rows.append(("in attention", f"all the tokens, with {', or '.join(heads) or f'1/{degree} of the heads'}"))
    return Table("Context", (), rows)


def schedule_rows(plan: Plan) -> list[tuple[str, str]]:
    pipeline, degree = plan.layout.pipeline, plan.layout.mesh.pipeline
    if pipeline is None:
        return []
    stages = len(pipeline.stages)
    schedule = PipelineSchedule(degree, stages // degree, plan.speed.micro_batches)
    return [
        ("schedule", f"{schedule_name(stages, degree)}, {stages} stages on {degree} pipeline ranks"),
        ("forward passes in flight", f"up to {schedule.in_flight(0)}, each of one stage"),
        ("bubble", f"{plan.speed.bubble_seconds / plan.speed.step_seconds:.0%} of a step"),
    ]


def stages_table(plan: Plan) -> Table:
    layout, pipeline = plan.layout, plan.layout.pipeline
    if pipeline is None:
        return Table("Pipeline stages", (), [])
    checkpointed = {*layout.checkpointed, *layout.selectively_checkpointed}
    ends = {0: pipeline.stem, len(pipeline.stages) - 1: pipeline.tail}
    rows: list[tuple[str, ...]] = []
    first = 0
    for stage, blocks in enumerate(pipeline.stages):
        ranks = ranks_at(stage % layout.mesh.pipeline, layout.mesh)
        numbers = span((first, first + len(blocks) - 1))
        recomputed = len(checkpointed.intersection(blocks))
        rows.append((f"stage {stage}", ranks, numbers, str(recomputed), ", ".join(ends.get(stage, ()))))
        first += len(blocks)
    return Table("Pipeline stages", ("", "ranks", "blocks", "checkpointed", "also has"), rows)
