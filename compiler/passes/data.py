"""The spec's data section. Whether the data exists has no bearing on the plan."""

from shardplan.compiler.paths import seen_from
from shardplan.schemas.plan.training import PlannedData
from shardplan.schemas.spec.data import HUB_PREFIX, Data, Evaluation, RowSource


def resolve_data(data: Data, spec_folder: str) -> PlannedData:
    def rebased(path: str) -> str:
        return path if path.startswith(HUB_PREFIX) else seen_from(spec_folder, path)

    evaluation = data.eval
    if evaluation and evaluation.path:
        evaluation = Evaluation(**evaluation.fields_except("path"), path=rebased(evaluation.path))
    sources = (RowSource(**each.fields_except("path"), path=rebased(each.path)) for each in data.sources or ())
    return PlannedData(
        path=rebased(data.path) if data.path else None,
        sources=tuple(sources),
        subset=data.subset,
        split=data.split,
        limit=data.limit,
        columns=data.columns,
        ignore_columns=data.ignore_columns,
        system_prompt=data.system_prompt,
        drop_system=data.drop_system,
        train_on=data.train_on,
        min_length=data.min_length,
        deduplicate=data.deduplicate,
        eval=evaluation,
        shuffle=data.shuffle,
        overflow=data.overflow,
        refuses_truncation=data.max_length is None and data.overflow is None,
    )
