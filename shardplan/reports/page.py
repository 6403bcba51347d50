"""A plan as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from shardplan.compiler.wording import gib
from shardplan.reports.facts import MEMORY, MESH, NODES_SHOWN, peak_parts, tables_of
from shardplan.reports.summary import summary_of
from shardplan.reports.tables import Table
from shardplan.schemas.mesh import AXES, LAYER_AXES, REGROUPED_AXES, TOKEN_AXES
from shardplan.schemas.plan import Plan, ServingPlan

_DEVICES_SHOWN = 16
_COLOURS = 5


def _nodes(plan: Plan) -> list[list[dict[str, object]]]:
    """Ranks of one colour form a tensor, expert or context group, or else one replica of a stage or of the model."""
    mesh, per_node = plan.layout.mesh, plan.cluster.devices_per_node
    group = next(map(mesh.size, mesh.active((*LAYER_AXES, *TOKEN_AXES))), mesh.size(*REGROUPED_AXES))

    def device(rank: int) -> dict[str, object]:
        places = [f"{AXES[axis].abbreviation} {mesh.coordinates(rank)[axis]}" for axis in mesh.used_axes]
        return {"rank": rank, "places": places, "colour": rank // group % _COLOURS}

    shown = range(min(per_node, _DEVICES_SHOWN))
    return [[device(node * per_node + each) for each in shown] for node in range(min(plan.cluster.nodes, NODES_SHOWN))]


def _chart(plan: Plan) -> dict[str, object]:
    memory, limit = plan.memory, plan.cluster.memory_bytes
    export = max(memory.export_peak_bytes - memory.peak_bytes, 0)
    parts = [*peak_parts(plan), ("headroom", memory.headroom_bytes), ("more for the export", export)]
    full = max(memory.needed_bytes, limit or 0, 1)
    bars = [
        {"name": name, "size": gib(size), "percent": 100 * size / full, "colour": colour}
        for colour, (name, size) in enumerate(parts)
        if size
    ]
    return {"bars": bars, "limit": limit and gib(limit), "limit_percent": 100 * (limit or 0) / full}


def as_html(plan: Plan | ServingPlan, title: str, more_tables: Sequence[Table] = ()) -> str:
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pictures = {"nodes": _nodes(plan), "chart": _chart(plan)} if isinstance(plan, Plan) else {}
    return environment.from_string(template).render(
        title=title,
        summary=summary_of(plan),
        tables=[*tables_of(plan), *more_tables],
        mesh_title=MESH,
        memory_title=MEMORY,
        **pictures,
    )
