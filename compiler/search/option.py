"""One point of the search, with its predicted time and memory."""

from dataclasses import dataclass, replace
from functools import cached_property

from shardplan.compiler.job import Job, Settings
from shardplan.compiler.memory.activations import activations_of, trace_of
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.search.speed import SpeedModel
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.plan.estimates import Memory, Speed
from shardplan.schemas.precision import DTYPE_BYTES


class _RememberingModel(SpeedModel):
    """A pipeline's ranks with the same kinds of block share one model, and ask it the same."""

    @cached_property
    def _known_seconds(self) -> dict[Settings, float]:
        return {}

    def seconds(self, settings: Settings) -> float:
        if settings not in self._known_seconds:
            self._known_seconds[settings] = super().seconds(settings)
        return self._known_seconds[settings]


def speed_model(estimator: Estimator) -> SpeedModel:
    activations = activations_of(estimator.job)
    trace = trace_of(estimator.job, activations, trained=True)
    hidden_size = trace.stream // activations.tokens // DTYPE_BYTES[trace.precision]
    return _RememberingModel(estimator, hidden_size)


@dataclass(frozen=True)
class Option:
    """A mesh and settings that the search considers. In a pipeline, those of one rank."""

    parallel: Parallel
    settings: Settings
    estimator: Estimator
    model: SpeedModel
    spare_share: float = 0.0

    @property
    def job(self) -> Job:
        return self.estimator.job

    @property
    def ranks(self) -> tuple["Option", ...]:
        """Without a pipeline, one stands for all."""
        return (self,)

    @property
    def room(self) -> int:
        return int(self.estimator.room * (1 - self.spare_share))

    @property
    def is_tight(self) -> bool:
        """It fits a GPU only with no memory to spare."""
        return self.job.cluster.gpu is not None and not self.spare_share

    @cached_property
    def seconds(self) -> float:
        return self.model.seconds(self.settings)

    @cached_property
    def tensor_bytes(self) -> int:
        return self.estimator.tensor_bytes(self.settings)

    @property
    def fits(self) -> bool:
        return self.tensor_bytes <= self.room and self.estimator.fits_host(self.settings)

    def memory(self, job: Job | None = None) -> Memory:
        """`job` may have other kernels."""
        return (Estimator(job, self.estimator.footprint) if job else self.estimator).memory(self.settings)

    def speed(self) -> Speed:
        return self.model.speed(self.settings)

    def recomputing(self, whole: int, selective: int) -> "Option":
        return replace(self, settings=replace(self.settings, checkpointed_blocks=whole, selective_blocks=selective))

    def offloading(self) -> "Option":
        return replace(self, settings=replace(self.settings, offloads_activations=True))
