"""Follows FSDP through a step, allocation by allocation, and keeps the fullest moment."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from shardplan.compiler.job import Settings
from shardplan.compiler.memory.activations import Level, StageBytes
from shardplan.compiler.memory.footprint import STEM, TAIL, Footprint, Stage
from shardplan.compiler.memory.sizes import LocalParameter, UnitBytes


class Peak(NamedTuple):
    total: int
    when: str
    gradients: int
    buffers: int
    activations: int


class Run(NamedTuple):
    """Like stages in a row."""

    stage: Stage
    sizes: StageBytes
    length: int
    is_recomputed: bool = False


def frees(unit: UnitBytes, settings: Settings) -> bool:
    """Whether the unit's weights are freed after the forward pass."""
    return unit.frees_after_forward and not settings.keep_gathered


def defers(unit: UnitBytes, settings: Settings) -> bool:
    """Whether it stays gathered, and adds up its gradients whole, until the step's last micro-batch."""
    return unit.reduced > 0 and (unit.is_replicated or settings.defer_reduction)


def runs_of(footprint: Footprint, sizes_of: Callable[[Stage], StageBytes]) -> list[Run]:
    return [Run(stage, sizes_of(stage), len(list(like))) for stage, like in groupby(footprint.stages)]


def _pieces(runs: Sequence[Run], recomputed: int) -> Iterator[Run]:
    """Memory changes evenly along a run, so only its ends are followed, and its middle is one jump."""
    for run in runs:
        first = min(run.length, recomputed) if isinstance(run.stage.kind, int) else 0
        recomputed -= first
        for count, is_recomputed in ((first, True), (run.length - first, False)):
            for each in (1, 1, count - 4, 1, 1) if count > 5 else (1,) * count:
                yield Run(run.stage, run.sizes, each, is_recomputed)


class _Replay:
    def __init__(self, footprint: Footprint, settings: Settings) -> None:
        self._footprint, self._settings = footprint, settings
        # An offloaded gradient leaves the device at once, unless it waits for its replicas.
        self._keeps_gradients = not footprint.offloaded.gradients or footprint.mesh.replicate > 1
        self.peak = Peak(0, "", 0, 0, 0)
        self._gradients = self._buffers = self._activations = 0
        # FSDP holds the latest buffer of each kind until it makes the next, so that streams can overlap.
        self._gathering = self._prefetched = self._reducing = 0
        self._is_first = self._is_last = True
        self._when = ""

    def _note(self, buffers: int = 0, activations: int = 0) -> None:
        total = self._gradients + self._buffers + buffers + self._activations + activations
        if total > self.peak.total:
            self.peak = Peak(
                total, self._when, self._gradients, self._buffers + buffers, self._activations + activations
            )

    def _is_accumulating(self, unit: UnitBytes) -> bool:
        return not self._is_first and defers(unit, self._settings)

    def _gather_for_forward(self, unit: UnitBytes) -> None:
        if self._is_accumulating(unit):
            return
        if unit.shards > 1:
            self._note(unit.weights + unit.weights // unit.shards)
            self._buffers += unit.weights - self._gathering
            self._gathering = unit.weights
        self._buffers += unit.weights
        self._note(unit.regrouped)

    def _gather_for_backward(self, unit: UnitBytes, following: UnitBytes | None) -> None:
        if frees(unit, self._settings):
            self._buffers += unit.weights - self._prefetched
            self._prefetched = 0
            self._note(unit.weights * (unit.shards > 1) + unit.regrouped)
        if following and following.shards > 1 and frees(following, self._settings):
            self._buffers += following.weights - self._prefetched
            self._prefetched = following.weights
            self._note(following.weights // following.shards)

    def _reduce(self, unit: UnitBytes, activations: int) -> None:
        is_accumulating = self._is_accumulating(unit)
        if defers(unit, self._settings) and not self._is_last:
            self._gradients += 0 if is_accumulating else unit.accumulated
            # Narrower gradients are widened one at a time.
            self._note(unit.largest_gradient * (unit.gradients < unit.accumulated), activations)
            return
        self._buffers += unit.reduced - self._reducing - unit.weights
        self._reducing = unit.reduced
        self._note(0 if is_accumulating else unit.gradients, activations)
        self._gradients -= unit.accumulated * is_accumulating
        result = unit.reduced // unit.shards
        self._note(result + unit.reduced * (unit.shards == 1), activations)
        if self._keeps_gradients and (self._is_first or is_accumulating):
            self._gradients += result

    def _note_level(self, level: Level, stage: Stage, activations: int) -> None:
        unit = stage.units[0] if stage.units else None
        adds_in_place = unit and self._is_accumulating(unit) and unit.gradients == unit.accumulated
        largest = max((each.largest_gradient for each in (unit, stage.experts_unit) if each), default=0)
        self._note(min(level.gradients, largest) if adds_in_place else level.gradients, level.activations + activations)

    def _forward(self, run: Run) -> None:
        stage, sizes = run.stage, run.sizes
        self._when = "the loss" if stage.kind == TAIL else "the forward pass"
        units = [*stage.units, *filter(None, [stage.experts_unit])]
        for unit in units:
            self._gather_for_forward(unit)
        keeps = stage.has_backward and not run.is_recomputed
        working = sizes.forward.activations if keeps else max(sizes.forward.activations - sizes.saved, sizes.stream)
        self._note(sizes.forward.gradients, working)
        self._buffers -= sum(unit.weights for unit in units if frees(unit, self._settings))
        self._activations += _kept(run)

    def _backward(self, run: Run, following: UnitBytes | None) -> None:
        stage, sizes, experts = run.stage, run.sizes, run.stage.experts_unit
        if not stage.has_backward:
            return
        place = {STEM: "the embedding", TAIL: "the head"}.get(stage.kind, "a block")  # type: ignore[arg-type]
        self._when = f"the backward pass of {place}"
        units = [*stage.units, *filter(None, [experts])]
        for unit, after in zip(units, [*units[1:], following], strict=False):
            self._gather_for_backward(unit, after)
        self._activations -= _kept(run)
        held = sizes.unsaved_input * run.is_recomputed
        if run.is_recomputed:
            self._note(activations=sizes.forward.activations + sizes.stream)
        for level in sizes.backward:
            self._note_level(level, stage, held)
        if experts:
            self._reduce(experts, held + (sizes.after_experts[0].activations if sizes.after_experts else 0))
            for level in sizes.after_experts:
                self._note_level(level, stage, held)
        self._buffers += stage.lasting_gradients
        if stage.kind == STEM and stage.lasting_gradients:  # a tied weight's two gradients, and their sum
            tied = min(stage.lasting_gradients, self._footprint.stages[-1].lasting_gradients)
            self._note(tied + stage.gradients - stage.lasting_gradients)
        for unit in reversed(stage.units):
            self._reduce(unit, sizes.stream * (stage.kind != STEM))

    def _repeat(self, count: int, follow: Callable[[], None]) -> None:
        gradients, buffers, activations = self._gradients, self._buffers, self._activations
        follow()
        self._gradients += (self._gradients - gradients) * (count - 1)
        self._buffers += (self._buffers - buffers) * (count - 1)
        self._activations += (self._activations - activations) * (count - 1)

    def micro_batch(self, runs: Sequence[Run], is_first: bool, is_last: bool) -> None:
        self._is_first, self._is_last, self._when = is_first, is_last, "the forward pass"
        footprint = self._footprint
        for unit in footprint.around:
            self._gather_for_forward(unit)
        for run in runs:
            self._repeat(run.length, lambda: self._forward(run))  # noqa: B023
        self._buffers -= self._gathering
        for run, earlier in zip(runs[::-1], [*runs[-2::-1], None], strict=True):
            following = next(iter(earlier.stage.units), earlier.stage.experts_unit) if earlier else None
            self._repeat(run.length, lambda: self._backward(run, following))  # noqa: B023
        self._when = "the last reduction"
        self._buffers -= sum(run.stage.lasting_gradients * run.length for run in runs if run.stage.has_backward)
        for unit in footprint.around:
            self._reduce(unit, 0)
        unmanaged = sum(each.stored_bytes * count for each, count in footprint.held if _is_trained_alone(each))
        self._gradients += unmanaged * is_first
        self._buffers = sum(unit.weights * count for unit, count in footprint.units if defers(unit, self._settings))
        self._gathering = self._prefetched = self._reducing = self._activations = 0
        if is_last:
            self._buffers = 0
            self._note(unmanaged)


def _is_trained_alone(held: LocalParameter) -> bool:
    return held.parameter.trainable and held.parameter.unit is None


def _kept(run: Run) -> int:
    return run.stage.has_backward * (run.sizes.stream if run.is_recomputed else run.sizes.saved)


def replay(footprint: Footprint, runs: Sequence[Run], settings: Settings, micro_batches: int) -> Peak:
    """The peak above the parameters and the optimizer's state."""
    state, pieces = _Replay(footprint, settings), list(_pieces(runs, settings.recomputed))
    followed = min(micro_batches, 3)
    for index in range(followed):
        state.micro_batch(pieces, is_first=index == 0, is_last=index == followed - 1)
    return state.peak
