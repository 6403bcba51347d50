"""The options that `mappings` and `deploy` share. The serving passes are imported only once a command runs."""

import shlex
from typing import TYPE_CHECKING, Annotated, assert_never

import typer

if TYPE_CHECKING:
    from shardplan.compiler.serving.needs import Needs
    from shardplan.schemas.plan import PlannedCluster
    from shardplan.schemas.serving import ParallelMapping
    from shardplan.schemas.serving.versions import Version

ModelArgument = Annotated[
    str, typer.Argument(help="A hub id, a folder, a config.json, a lock file, a run or an adapter's folder.")
]
BaseModelOption = Annotated[str | None, typer.Option(help="An adapter's base model, in place of the one it names.")]
VersionOption = Annotated[str | None, typer.Option(help="The engine's release, as in 0.31. Default: the newest known.")]
RevisionOption = Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")]
EngineOption = Annotated[str | None, typer.Option(help="vllm, sglang or trtllm.")]
EngineArgsOption = Annotated[
    str, typer.Option(help="The engine's other arguments, in quotes. Some change its sharding or its memory.")
]
DeviceOption = Annotated[str | None, typer.Option(help="Check memory on this GPU: h100-80gb, b200-180gb, ...")]
MemoryOption = Annotated[float | None, typer.Option(help="Memory of one GPU, for a device that is not in the table.")]
ReplicationOption = Annotated[
    bool, typer.Option("--kv-replication/--no-kv-replication", help="Allow more GPUs than key/value heads.")
]


def mapping_from(label: str) -> "ParallelMapping":
    from shardplan.schemas.serving import parse_mapping

    try:
        return parse_mapping(label)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--mapping") from None


def version_from(written: str | None) -> "Version | None":
    from shardplan.schemas.serving.versions import parse_version

    if written is None:
        return None
    if (version := parse_version(written)) is None:
        raise typer.BadParameter(
            f"should be a release number such as 0.31.0, not {written}", param_hint="--engine-version"
        )
    return version


def _cluster(device: str | None, memory_gib: float | None) -> "PlannedCluster | None":
    from returns.result import Failure, Success

    from shardplan.compiler.passes.cluster import resolve_cluster
    from shardplan.compiler.results import outcome
    from shardplan.schemas.spec import Cluster

    if memory_gib is not None and not 0 < memory_gib <= 2**20:
        raise typer.BadParameter(f"should be above 0 and at most {2**20}", param_hint="--memory-gib")
    if not device and memory_gib is None:
        return None
    match outcome(resolve_cluster(Cluster(device=device or "gpu", memory_gib=memory_gib))):
        case Success(cluster):
            return cluster
        case Failure(errors):
            hint = errors[0].hint.replace("memory_gib", "--memory-gib")
            raise typer.BadParameter(f"{errors[0].message}: {hint}", param_hint="--device")
        case other:
            assert_never(other)


def needs_from(
    engine: str | None, engine_args: str, device: str | None, memory_gib: float | None, kv_replication: bool
) -> "Needs":
    from shardplan.compiler.devices import GPUS
    from shardplan.compiler.serving.arguments import Arguments
    from shardplan.compiler.serving.engines import ENGINES
    from shardplan.compiler.serving.needs import Needs
    from shardplan.compiler.wording import either

    if engine is not None and engine.lower() not in ENGINES:
        raise typer.BadParameter(f"should be {either(ENGINES)}, not {engine}", param_hint="--engine")
    if engine_args and engine is None:
        raise typer.BadParameter("needs --engine", param_hint="--engine-args")
    try:
        arguments = Arguments(tuple(shlex.split(engine_args)))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--engine-args") from None
    chosen = None if engine is None else ENGINES[engine.lower()]
    if (cluster := _cluster(device, memory_gib)) is None:
        return Needs(chosen, arguments, kv_replication)
    name = cluster.device
    return Needs(chosen, arguments, kv_replication, cluster.memory_bytes, device=name, hardware=GPUS.get(name))
