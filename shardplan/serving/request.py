"""What `deploy` was asked to write, and the check that comes before any writing."""

from dataclasses import dataclass, field

from shardplan.compiler.serving.adapters import check_adapter
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import diagnostics_for, judge, model_warnings
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError, has_errors
from shardplan.schemas.serving import ParallelMapping, Phase
from shardplan.schemas.serving.shape import ServingShape
from shardplan.schemas.serving.versions import Version
from shardplan.serving.writer import Launch, NamedAdapter


@dataclass(frozen=True)
class DeployRequest:
    model: str
    shape: ServingShape
    mapping: ParallelMapping
    phase: Phase
    gpus_per_node: int | None = None
    """None: as in the base deployment, or as the device has."""
    needs: Needs = field(default_factory=Needs)
    worker: str | None = None
    model_path: str | None = None
    """The model that the engine should load. None leaves it as it is."""
    engine_version: Version | None = None
    adapter: NamedAdapter | None = None

    def launch(self, engine: Engine, node_size: int) -> Launch:
        """All pods are alike, so it takes the fewest nodes that share the GPUs equally and split no group unevenly."""
        mapping = self.mapping
        groups = (mapping.tensor_size, mapping.stage_devices)
        per_pod = max(
            gpus
            for gpus in range(1, min(mapping.devices, node_size) + 1)
            if mapping.devices % gpus == 0 and all(group % gpus == 0 or gpus % group == 0 for group in groups)
        )
        return Launch(mapping, self.phase, self.shape, engine.version, mapping.devices // per_pod)


def require_servable(shape: ServingShape, needs: Needs) -> Diagnostics:
    """The warnings about the adapter. Raises if it or the engine's arguments rule out every mapping."""
    about_adapter = check_adapter(
        needs.adapter, shape, needs.engines, "serve a merged model (shardplan export --merge)"
    )
    found = needs.argument_errors or tuple(each.with_path("") for each in about_adapter)
    if has_errors(found):
        raise ShardplanError(*found)
    return found


def verify_mapping(request: DeployRequest, needs: Needs, path: str) -> Diagnostics:
    """The mapping's warnings and notes, placed at `path`. Raises if the mapping or the arguments are invalid."""
    found = require_servable(request.shape, needs)
    verdict = judge(request.shape, request.mapping, needs)
    found += (*diagnostics_for(request.shape, verdict, needs, path), *model_warnings(request.shape, needs))
    if not verdict.valid:
        raise ShardplanError(*found)
    return found
