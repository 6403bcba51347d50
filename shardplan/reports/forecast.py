"""How long a run is predicted to take, and what it costs in device time."""

from typing import NamedTuple

from shardplan.compiler.devices import GPUS
from shardplan.reports.tables import Table
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.objectives import Kto, WithReference
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import Steps

_SECONDS_IN_AN_HOUR = 3600


class EpochSize(NamedTuple):
    examples: float
    tokens: float
    origin: str
    """Where the figures come from."""


def _figure(value: float) -> str:
    if value < 0.001:
        return "under 0.001"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _span(least: float, most: float) -> str:
    low, high = _figure(least), _figure(most)
    return high if low == high else f"{low} to {high}"


def _run_tokens(plan: Plan, epoch: EpochSize | None, is_images: bool) -> tuple[float, str]:
    """The tokens that the forecast is for, and what they stand for. An image counts as `max_length` of them."""
    training, length = plan.training, plan.training.length
    if isinstance(length, Steps):
        tokens = length.steps * training.step_tokens
        return tokens, f"{length.steps:,} steps" + ("" if is_images else f", of at most {tokens:,} tokens in all")
    if epoch is None:
        tokens, amount = (10**6 * training.max_length, "a million images") if is_images else (10**9, "a billion tokens")
        return tokens, f"{amount}, since the size of the data is not known here"
    amount = f"{epoch.examples:,.0f} images" if is_images else f"{epoch.tokens:,.0f} tokens"
    epochs = f"{length.epochs:g} {'epoch' if length.epochs == 1 else 'epochs'}"
    return length.epochs * epoch.tokens, f"{epochs} of {amount}, {epoch.origin}"


def _assumed_device(plan: Plan) -> str:
    cluster = plan.cluster
    if cluster.device_type == "cpu":
        return "one typical CPU core for each rank"
    known = cluster.device in GPUS
    return f"the data sheet's rates for {cluster.device}" if known else f"that {cluster.device} is as fast as an A100"


def _step_fill(plan: Plan, epoch: EpochSize | None) -> float:
    """The share of a full step's tokens that the data's steps have."""
    training = plan.training
    if epoch is None or training.batch_size is None:
        return 1
    return min(epoch.tokens / epoch.examples / training.example_tokens, 1)


def forecast(plan: Plan, epoch: EpochSize | None) -> Table:
    """A step of short examples takes at least its share of a full step's time, and at most all of it."""
    training = plan.training
    is_images = isinstance(plan.model.family, DiffusionUNet)
    tokens, amount = _run_tokens(plan, epoch, is_images)
    fill = _step_fill(plan, epoch)
    full_rate = training.step_tokens / plan.speed.step_seconds
    hours = tokens / full_rate / _SECONDS_IN_AN_HOUR
    unit, rate = ("images", full_rate / training.max_length) if is_images else ("tokens", full_rate)
    rows = [(f"{unit}/s", _span(rate * fill, rate)), ("for", amount), ("hours", _span(hours, hours / fill))]
    if plan.cluster.device_type == "cuda":
        gpu_hours = hours * plan.cluster.devices
        rows.append(("GPU-hours", _span(gpu_hours, gpu_hours / fill)))
    assumed = _assumed_device(plan)
    if fill < 1:
        mean_length = round(fill * training.max_length)
        assumed += (
            f"; a step of {training.unit} of {mean_length:,} tokens takes {fill:.0%} to 100% of a full one's time"
        )
    elif not is_images:
        assumed += f"; {training.unit} of {training.max_length:,} tokens"
    note = "from a model of the hardware, not a measurement; without loading, compiling, evaluating and saving"
    if isinstance(plan.objective, WithReference):
        note += "; the reference takes one more forward pass over the data"
    if isinstance(plan.objective, Kto):
        note += ", and the mismatched pairs one for it and one in each step"
    return Table("Forecast", (), [*rows, ("assumes", assumed)], note)
