"""The learning rate of each step. It depends on the step alone, so a checkpoint needs no state for it."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from transformers import get_scheduler

from shardplan.schemas.spec.train import Schedule


@lru_cache(maxsize=1)
def _factors(schedule: Schedule, steps: int) -> Callable[[int], float]:
    name = "constant_with_warmup" if schedule.name == "constant" else schedule.name
    warmup = schedule.warmup_steps or math.ceil(schedule.warmup_ratio * steps)
    factor: Callable[[int], float] = get_scheduler(name, torch.optim.SGD([torch.zeros(0)]), warmup, steps).lr_lambdas[0]
    return factor


def rate_factor(schedule: Schedule, step: int, steps: int) -> float:
    """What transformers' `Trainer` multiplies the rate by in this step. Steps count from 1."""
    return _factors(schedule, steps)(step - 1)
