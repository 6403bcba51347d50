"""One point of the search, with its predicted time and memory."""

from dataclasses import dataclass, replace
from functools import cached_property

from shardplan.compiler.job import Settings
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.search.speed import SpeedModel
from shardplan.schemas.mesh import Parallel


@dataclass(frozen=True)
class Option:
    """A mesh and settings that the search considers."""

    parallel: Parallel
    settings: Settings
    estimator: Estimator
    model: SpeedModel
    spare_share: float = 0.0

    @property
    def room(self) -> int:
        return int(self.estimator.room * (1 - self.spare_share))

    @property
    def is_tight(self) -> bool:
        """It fits a GPU only with no memory to spare."""
        return self.estimator.job.cluster.gpu is not None and not self.spare_share

    @cached_property
    def seconds(self) -> float:
        return self.model.seconds(self.settings)

    @cached_property
    def tensor_bytes(self) -> int:
        return self.estimator.tensor_bytes(self.settings)

    @property
    def fits(self) -> bool:
        return self.tensor_bytes <= self.room and self.estimator.fits_host(self.settings)

    def recomputing(self, whole: int, selective: int) -> "Option":
        return replace(self, settings=replace(self.settings, checkpointed_blocks=whole, selective_blocks=selective))

    def offloading(self) -> "Option":
        return replace(self, settings=replace(self.settings, offloads_activations=True))
