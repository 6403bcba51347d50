"""The metrics that follow from a step's time: its speed, the memory so far and the time that is left."""

import time
from collections.abc import Sequence

import torch

from shardplan.runtime.parallel.control import largest
from shardplan.schemas.plan import Plan
from shardplan.training.trackers.metrics import Metrics
from shardplan.training.trackers.peak import peak_so_far
from shardplan.training.trackers.peak_rate import peak_rate


def step_flops(plan: Plan, lengths: Sequence[int]) -> float:
    """The model's arithmetic for examples of these lengths."""
    speed = plan.speed
    assert speed.token_flops is not None
    prompted = [length + plan.forward.virtual_tokens for length in lengths]
    return speed.token_flops * sum(prompted) + speed.attention_flops * sum(length**2 for length in prompted)


class Throughput:
    """Making one is a collective, and so is `of`, which never waits for a GPU."""

    def __init__(self, plan: Plan, device: torch.device, last_step: int) -> None:
        self._plan, self._device, self._last_step = plan, device, last_step
        # A plan's fingerprint leaves out its estimates, so one node's copy may lack them.
        lacks_flops = largest(int(plan.speed.token_flops is None))
        self._peak_rate = None if lacks_flops else peak_rate(plan, device)
        self._first_report: tuple[float, float] | None = None

    def _seconds_per_step(self, metrics: Metrics) -> float:
        """With evaluating and saving. The first step is slow, so it counts only until there is another."""
        if self._first_report is None:
            self._first_report = (metrics["step"], time.perf_counter())
            return metrics["seconds"]
        step, reported_at = self._first_report
        return (time.perf_counter() - reported_at) / (metrics["step"] - step)

    def of(self, metrics: Metrics, lengths: Sequence[int]) -> Metrics:
        derived = {"tokens_per_second": metrics["tokens"] / metrics["seconds"]}
        if self._peak_rate:
            derived["mfu"] = step_flops(self._plan, lengths) / metrics["seconds"] / self._peak_rate
        derived["peak_memory_bytes"] = largest(peak_so_far(self._device))
        derived["seconds_left"] = (self._last_step - metrics["step"]) * self._seconds_per_step(metrics)
        return derived
