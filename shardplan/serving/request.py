"""What `deploy` was asked to write, and the check that comes before any writing."""

from dataclasses import dataclass, field

from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import diagnostics_for, judge, model_warnings
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError
from shardplan.schemas.serving import ParallelMapping, Phase
from shardplan.schemas.serving.shape import ServingShape
from shardplan.serving.writer import Launch


@dataclass(frozen=True)
class DeployRequest:
    model: str
    shape: ServingShape
    mapping: ParallelMapping
    phase: Phase
    gpus_per_node: int = 8
    needs: Needs = field(default_factory=Needs)
    worker: str | None = None
    model_path: str | None = None
    """The model that the engine should load. None leaves it as it is."""

    @property
    def launch(self) -> Launch:
        # All pods are alike, so take the fewest nodes that share the GPUs equally.
        devices = self.mapping.devices
        per_pod = max(gpus for gpus in range(1, min(devices, self.gpus_per_node) + 1) if devices % gpus == 0)
        return Launch(self.mapping, self.phase, devices // per_pod, self.shape.context)


def verify_mapping(request: DeployRequest, needs: Needs, path: str) -> Diagnostics:
    """The mapping's warnings and notes, placed at `path`. Raises if the mapping or the arguments are invalid."""
    if needs.argument_errors:
        raise ShardplanError(*needs.argument_errors)
    verdict = judge(request.shape, request.mapping, needs)
    found = (*diagnostics_for(request.shape, verdict, needs, path), *model_warnings(request.shape, needs))
    if not verdict.valid:
        raise ShardplanError(*found)
    return found
