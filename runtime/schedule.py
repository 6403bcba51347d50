"""The learning rate of each step. It depends on the step alone, so a checkpoint needs no state for it."""

from collections.abc import Callable
from functools import lru_cache

import torch
from transformers import get_scheduler, get_wsd_schedule

from shardplan.schemas.plan.training import Training
from shardplan.schemas.spec.train import Schedule


@lru_cache(maxsize=1)
def _factors(schedule: Schedule, warmup: int, steps: int) -> Callable[[int], float]:
    """transformers' schedule of that name, which decays to 0."""
    optimizer = torch.optim.SGD([torch.zeros(0)])
    if schedule.name == "wsd":
        decay = min(schedule.decay_in(steps), max(steps - warmup, 0))
        scheduler = get_wsd_schedule(optimizer, warmup, decay, steps)
    else:
        name = "constant_with_warmup" if schedule.name == "constant" else schedule.name
        scheduler = get_scheduler(name, optimizer, warmup, steps)
    factor: Callable[[int], float] = scheduler.lr_lambdas[0]
    return factor


def rate_factor(training: Training, step: int, steps: int | None) -> float:
    """What transformers' `Trainer` multiplies the rate by in this step. Steps count from 1.

    `steps` may be None if the schedule does not depend on the length of the run.
    """
    schedule = training.schedule
    warmup = schedule.warmup_in(steps) if steps else schedule.warmup_steps
    factor = _factors(schedule, warmup, steps or 1)(step - 1)
    # As in transformers, only wsd warms up from the minimum. The others warm up from 0.
    if not schedule.min_lr or (step <= warmup and schedule.name != "wsd"):
        return factor
    floor = schedule.min_lr / training.learning_rate
    return floor + (1 - floor) * factor
