"""The options of adapters, and of their token rows, that the plan goes without."""

from collections.abc import Iterator

from shardplan.compiler.ignored.wording import cannot_honour, without_effect
from shardplan.compiler.job import Job
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.plan.adapters import ResolvedAdapter
from shardplan.schemas.spec.adapters import AdapterBase, Bottleneck, LowRank, Mergeable, Tieable


def _is_changed(adapter: AdapterBase, key: str) -> bool:
    """Whether the adapter has this option, at another value than its default."""
    field = type(adapter).model_fields.get(key)
    return field is not None and getattr(adapter, key) != field.default


def _options(path: str, adapter: AdapterBase, resolved: ResolvedAdapter, merges: bool) -> Iterator[Diagnostic]:
    for key in ("init_a", "init_b", "init_std"):
        if adapter.init_from and _is_changed(adapter, key):
            yield without_effect(f"{path}.{key}", "the weights start from init_from")
    if isinstance(adapter, LowRank) and not adapter.dropout and _is_changed(adapter, "dropout_position"):
        yield without_effect(f"{path}.dropout_position", "dropout is 0")
    if isinstance(adapter, Bottleneck) and adapter.norm_position is None and _is_changed(adapter, "norm_type"):
        yield without_effect(f"{path}.norm_type", "the adapter has no norm")
    if isinstance(adapter, Tieable) and adapter.weight_tying and not resolved.ties:
        yield without_effect(f"{path}.weight_tying", "no two adapted blocks have a weight to share")
    if isinstance(adapter, Mergeable) and merges and not adapter.merge and "merge" in adapter.model_fields_set:
        reason = "another adapter is merged, and the export merges all or none"
        yield cannot_honour(f"{path}.merge", reason, "give every adapter the same merge")


def _trains_whole_vocabulary(job: Job) -> bool:
    graph = job.placing.graph
    tables = {f"{graph.embedding}.weight", f"{graph.head}.weight"}
    return all(weight.trainable for weight in job.placing.network.weights if weight.origin.base_name in tables)


def ignored_adapter_options(job: Job) -> Iterator[Diagnostic]:
    resolved = {adapter.scheme: adapter for adapter in job.placing.network.adapters}
    merges = any(adapter.merge for adapter in resolved.values())
    for path, adapter in job.spec.adapters:
        if isinstance(adapter, AdapterBase):
            yield from _options(path, adapter, resolved[adapter.scheme], merges)
    if job.spec.tokenizer.train_tokens not in ("auto", ()) and _trains_whole_vocabulary(job):
        yield without_effect("tokenizer.train_tokens", "every row of the embedding and the head is trained")
