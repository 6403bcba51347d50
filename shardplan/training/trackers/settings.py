"""A job's settings as the trackers show them."""

from collections.abc import Iterator, Mapping

from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import spec_adapters

Setting = str | int | float | bool


def _flattened(value: object, path: str) -> Iterator[tuple[str, Setting]]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, Setting):
        yield path, value


def settings_of(plan: Plan) -> dict[str, Setting]:
    """By dotted key, which is the spec's where the spec has one."""
    train = plan.training.model_dump(mode="json")
    train |= train.pop("length") | {"micro_batch_tokens": plan.micro_batch_tokens}
    data = plan.data.model_dump(mode="json", exclude={"columns", "refuses_truncation"}) if plan.data else {}
    data["max_length"] = train.pop("max_length")
    # An adapter's lists name layers, and may have thousands.
    adapters = [
        {key: value for key, value in adapter.model_dump(mode="json").items() if not isinstance(value, list)}
        for adapter in spec_adapters(plan.adapters)
    ]
    sections = {
        "job_id": plan.job_id,
        "model": plan.model.model_dump(mode="json", include={"source", "architecture", "init"}),
        "summary": plan.summary.model_dump(),
        "cluster": plan.cluster.model_dump(include={"nodes", "devices_per_node", "device"}),
        "parallel": plan.layout.mesh.model_dump(exclude={"expert_shard"}),
        "precision": plan.precision,
        "objective": plan.objective.model_dump(mode="json"),
        "adapter": adapters[0] if len(adapters) == 1 else adapters,
        "data": data,
        "train": train,
    }
    return dict(_flattened(sections, ""))
