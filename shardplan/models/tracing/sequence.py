"""Marks the tensors of a timeline that sequence parallelism would split."""

from collections.abc import Sequence

from shardplan.models.tracing.timeline import Timeline
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.activations import ON_SHARES
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.names import enclosing, generalize


def mark_shares(timeline: Timeline, graph: ModelGraph, blocks: Sequence[str]) -> None:
    """They are a block's input, its sublayers' outputs and what it makes of those. A sublayer's input is gathered."""
    probed = graph.probe.sequence if isinstance(graph.probe, Probe) else None
    if probed is None or probed.obstacle:
        return
    sublayers = {module.name for module in graph.modules if generalize(module.name) in probed.sublayers}
    scopes = {*blocks, *sublayers}
    made = [each for each in timeline.allocations if enclosing(each.module, scopes) in blocks]
    given = [timeline.inputs[block] for block in blocks if block in timeline.inputs]
    of_forward = (each for each in timeline.allocations if each.allocated_at < timeline.backward_from)
    outputs = [each for each in of_forward if generalize(each.module) in probed.last_layers]
    gathered = {id(allocation) for name, allocation in timeline.inputs.items() if name in sublayers}
    for allocation in (*made, *given, *outputs):
        if allocation.growth == "linear" and not allocation.part and id(allocation) not in gathered:
            allocation.part = ON_SHARES
