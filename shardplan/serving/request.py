"""What `deploy` was asked to write, and the check that comes before any writing."""

from dataclasses import dataclass, field

from shardplan.compiler.serving.adapters import check_adapter, limited_layers
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.needs import Needs, pod_size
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
        nodes = self.mapping.devices // pod_size(self.mapping, node_size)
        return Launch(self.mapping, self.phase, self.shape, engine.version, nodes)


def require_servable(shape: ServingShape, needs: Needs) -> Diagnostics:
    """The warnings about the adapter. Raises if it or the engine's arguments rule out every mapping."""
    how_to_merge = "serve a merged model (shardplan export --merge, or peft's merge_and_unload)"
    about_adapter = (*check_adapter(needs.adapter, shape, needs.engines, how_to_merge), *limited_layers(needs))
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
