"""Replays FSDP's allocations and frees through one optimizer step, and records the peak."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, zip_longest
from typing import NamedTuple

from shardplan.compiler.job import Settings
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.section_bytes import LocalPeak, SectionBytes
from shardplan.compiler.memory.sections import STEM, TAIL, Section
from shardplan.compiler.memory.sizes import FP32, UnitBytes
from shardplan.schemas.mesh import Axis

_SECTION_NAMES: dict[int | str, str] = {STEM: "the embedding", TAIL: "the head"}
# The first micro-batch, one in the middle and the last: the others repeat the middle one.
_MICRO_BATCHES_REPLAYED = 3


class Peak(NamedTuple):
    total: int
    when: str
    gradients: int
    buffers: int
    activations: int


_NO_PEAK = Peak(total=0, when="", gradients=0, buffers=0, activations=0)


class Replayed(NamedTuple):
    """One micro-batch: its peak, and the gradients and buffers that it leaves behind."""

    peak: Peak
    gradients: int
    buffers: int


class Segment(NamedTuple):
    """Consecutive identical sections."""

    section: Section
    sizes: SectionBytes
    length: int
    kept: int | None = None
    """What a block that is recomputed keeps besides its input. None: it is not recomputed."""
    is_offloaded: bool = False

    @property
    def saved(self) -> int:
        """For the backward pass, by one section."""
        if not self.section.has_backward:
            return 0
        return self.sizes.saved if self.kept is None else self.sizes.hidden_state + self.kept


def reshards(unit: UnitBytes, settings: Settings) -> bool:
    """Whether the unit's all-gathered weights are freed after the forward pass."""
    return unit.reshard_after_forward and not settings.keep_gathered


def defers_reduction(unit: UnitBytes, settings: Settings) -> bool:
    """Whether the unit stays all-gathered, and accumulates unsharded gradients, until the last micro-batch."""
    return unit.reduced > 0 and (unit.is_replicated or settings.defer_reduction)


def segments_of(footprint: Footprint, sizes_of: Callable[[Section], SectionBytes]) -> list[Segment]:
    return [Segment(section, sizes_of(section), len(list(same))) for section, same in groupby(footprint.sections)]


def with_settings(segments: Sequence[Segment], settings: Settings) -> list[Segment]:
    """Splits the segments where the settings treat blocks differently."""
    checkpointed, selective = settings.checkpointed_blocks, settings.selective_blocks
    split = []
    for section, sizes, length, *_ in segments:
        whole = min(length, checkpointed) if section.is_block else 0
        partly = min(length - whole, selective) if section.is_block else 0
        checkpointed -= whole
        selective -= partly
        is_offloaded = settings.offloads_activations and section.is_block
        for count, kept in ((whole, 0), (partly, sizes.costly), (length - whole - partly, None)):
            if count:
                split.append(Segment(section, sizes, count, kept, is_offloaded))
    offloaded = [place for place, segment in enumerate(split) if segment.is_offloaded]
    if not offloaded:
        return split
    earlier, last_blocks, tail = split[: offloaded[-1]], split[offloaded[-1]], split[offloaded[-1] + 1 :]
    others = [last_blocks._replace(length=last_blocks.length - 1)] if last_blocks.length > 1 else []
    return [*earlier, *others, last_blocks._replace(length=1, is_offloaded=False), *tail]


def _with_single_ends(segments: Sequence[Segment]) -> Iterator[Segment]:
    """Splits off the two sections at each end of a segment.

    Memory changes linearly along a segment, so the peak is at an end, and the middle can be replayed as one jump.
    """
    for section, sizes, count, kept, is_offloaded in segments:
        lengths = (1, 1, count - 4, 1, 1) if count > 5 else (1,) * count
        for length in lengths:
            yield Segment(section, sizes, length, kept, is_offloaded)


class _Replay:
    def __init__(self, footprint: Footprint, settings: Settings) -> None:
        self._footprint = footprint
        self._settings = settings
        # An offloaded gradient leaves the device at once, unless it waits for the all-reduce between replicas.
        self._keeps_gradients = not footprint.offloaded.gradients or footprint.mesh.replicate > 1
        self._unmanaged_gradients = sum(
            local.stored_bytes * count
            for local, count in footprint.parameter_counts
            if local.parameter.trainable and local.parameter.unit is None
        )
        # What is summed outside the units is first copied into one buffer.
        self._summed_gradients = sum(
            local.stored * FP32 * count
            for local, count in footprint.parameter_counts
            if local.parameter.summed_over not in ((), (Axis.PIPELINE,))
        )
        self._peak = _NO_PEAK
        # The bytes that are allocated now.
        self._gradients = self._buffers = self._activations = 0
        # FSDP keeps the latest buffer of each kind until it makes the next, so that streams can overlap.
        self._all_gather_buffer = self._prefetch_buffer = self._reduce_buffer = 0
        # The activations that are on their way to the host.
        self._leaving = 0
        # Which micro-batch of the step this is.
        self._is_first = self._is_last = True
        self._when = ""

    def _update_peak(self, buffers: int = 0, activations: int = 0) -> None:
        """The arguments are temporary bytes, on top of those that are allocated now."""
        buffers += self._buffers
        activations += self._activations
        total = self._gradients + buffers + activations
        if total > self._peak.total:
            self._peak = Peak(total, self._when, self._gradients, buffers, activations)

    def _is_accumulating(self, unit: UnitBytes) -> bool:
        return not self._is_first and defers_reduction(unit, self._settings)

    def _gather_for_forward(self, unit: UnitBytes) -> None:
        if self._is_accumulating(unit):
            return
        if unit.shards > 1:
            self._update_peak(unit.weights + unit.weights // unit.shards)
            self._buffers += unit.weights - self._all_gather_buffer
            self._all_gather_buffer = unit.weights
        self._buffers += unit.weights
        self._update_peak(unit.reordered)

    def _gather_for_backward(self, unit: UnitBytes, prefetched: UnitBytes | None) -> None:
        if reshards(unit, self._settings):
            self._buffers += unit.weights - self._prefetch_buffer
            self._prefetch_buffer = 0
            all_gather_output = unit.weights if unit.shards > 1 else 0
            self._update_peak(all_gather_output + unit.reordered)
        if prefetched and prefetched.shards > 1 and reshards(prefetched, self._settings):
            self._buffers += prefetched.weights - self._prefetch_buffer
            self._prefetch_buffer = prefetched.weights
            self._update_peak(prefetched.weights // prefetched.shards)

    def _reduce(self, unit: UnitBytes, activations: int) -> None:
        is_accumulating = self._is_accumulating(unit)
        if defers_reduction(unit, self._settings) and not self._is_last:
            if not is_accumulating:
                self._gradients += unit.accumulated
            # Gradients are cast to the reduction dtype one at a time.
            is_upcast = unit.gradients < unit.accumulated
            self._update_peak(unit.largest_gradient if is_upcast else 0, activations)
            return
        self._buffers += unit.reduced - self._reduce_buffer - unit.weights
        self._reduce_buffer = unit.reduced
        self._update_peak(0 if is_accumulating else unit.gradients, activations)
        if is_accumulating:
            self._gradients -= unit.accumulated
        result = unit.reduced // unit.shards
        unsharded_copy = unit.reduced if unit.shards == 1 else 0
        self._update_peak(result + unsharded_copy, activations)
        if self._keeps_gradients and (self._is_first or is_accumulating):
            self._gradients += unit.kept

    def _lasting_gradients(self, section: Section) -> int:
        """After the first micro-batch, a gradient that no unit manages is added to the one that is there."""
        return section.lasting_gradients - (0 if self._is_first else section.unmanaged_gradients)

    def _reach(self, local_peak: LocalPeak, section: Section, activations: int) -> None:
        gradients = local_peak.gradients
        unit = section.units[0] if section.units else None
        if unit and self._is_accumulating(unit) and unit.gradients == unit.accumulated:
            # Each new gradient is added in place, so only one is alive at a time.
            largest = max(each.largest_gradient for each in (unit, section.experts_unit) if each)
            gradients = min(gradients, largest)
        elif not self._is_first and section.is_block and section.unmanaged_gradients == section.gradients:
            gradients = min(gradients, section.largest_gradient)
        self._update_peak(gradients, local_peak.activations + activations)

    def _prefetched_in_forward(self, section: Section, later: Section | None) -> int:
        """The all-gather buffers of the next block, if it or this one has dispatched experts."""
        if not (self._footprint.prefetches_experts and later and section.is_block and later.is_block):
            return 0
        units = later.all_units if section.experts_unit or later.experts_unit else ()
        return sum(unit.weights for unit in units if unit.shards > 1 and not self._is_accumulating(unit))

    def _prefetched_in_backward(self, section: Section, earlier: Section | None) -> int:
        """The all-gather buffer of the earlier block's experts. FSDP prefetches that block's other weights anyway."""
        unit = earlier.experts_unit if earlier and section.is_block and self._footprint.prefetches_experts else None
        return unit.weights if unit and unit.shards > 1 and reshards(unit, self._settings) else 0

    def _forward(self, segment: Segment, later: Section | None) -> None:
        section, sizes = segment.section, segment.sizes
        self._when = "the loss" if section.kind == TAIL else "the forward pass"
        units = section.all_units
        prefetched = self._prefetched_in_forward(section, later)
        self._buffers += prefetched
        for unit in units:
            self._gather_for_forward(unit)
        activations = sizes.forward.activations
        if segment.kept is not None or not section.has_backward:
            activations = max(activations - sizes.saved, sizes.hidden_state)
            activations += (segment.kept or 0) if section.has_backward else 0
        self._update_peak(sizes.forward.gradients, activations)
        self._buffers -= prefetched + sum(unit.weights for unit in units if reshards(unit, self._settings))
        saved = segment.saved
        self._activations += saved - self._leaving
        self._leaving = saved if segment.is_offloaded else 0

    def _backward(self, segment: Segment, before: Segment | None) -> None:
        """`before` is what the backward pass reaches after this section."""
        section, sizes, earlier = segment.section, segment.sizes, before.section if before else None
        if not section.has_backward:
            return
        self._when = f"the backward pass of {_SECTION_NAMES.get(section.kind, 'a block')}"
        units = section.all_units
        next_unit = earlier.all_units[0] if earlier and earlier.all_units else None
        prefetched_experts = self._prefetched_in_backward(section, earlier)
        self._buffers += prefetched_experts
        for unit, prefetched in zip(units, [*units[1:], next_unit], strict=False):
            self._gather_for_backward(unit, prefetched)
        self._activations -= segment.saved
        if before and before.is_offloaded:
            self._activations += before.saved
        checkpoint_input = 0
        if segment.kept is not None:
            checkpoint_input = sizes.unsaved_input
            self._update_peak(activations=sizes.recomputation + sizes.hidden_state)
        for local_peak in sizes.backward:
            self._reach(local_peak, section, checkpoint_input)
        if section.experts_unit:
            remaining = sizes.after_experts[0].activations if sizes.after_experts else 0
            self._reduce(section.experts_unit, checkpoint_input + remaining)
            for local_peak in sizes.after_experts:
                self._reach(local_peak, section, checkpoint_input)
        self._buffers += self._lasting_gradients(section)
        if section.kind == STEM and section.lasting_gradients:  # a tied weight's two gradients, and their sum
            tail = self._footprint.sections[-1]
            tied = min(section.lasting_gradients, tail.lasting_gradients) if tail.kind == TAIL else 0
            self._update_peak(tied + section.gradients - section.lasting_gradients)
        input_gradient = 0 if section.kind == STEM else sizes.hidden_state
        for unit in reversed(section.units):
            self._reduce(unit, input_gradient)
        self._buffers -= prefetched_experts

    def _repeat(self, count: int, replay_section: Callable[[], None]) -> None:
        """Replays one section, and extrapolates the change in memory to `count` of them."""
        gradients, buffers, activations = self._gradients, self._buffers, self._activations
        replay_section()
        self._gradients += (self._gradients - gradients) * (count - 1)
        self._buffers += (self._buffers - buffers) * (count - 1)
        self._activations += (self._activations - activations) * (count - 1)

    def _forward_pass(self, segments: Sequence[Segment]) -> None:
        self._when = "the forward pass"
        for unit in self._footprint.outer_units:
            self._gather_for_forward(unit)
        for segment, later in zip_longest(segments, segments[1:]):
            self._repeat(segment.length, partial(self._forward, segment, later.section if later else None))
        self._buffers -= self._all_gather_buffer

    def _backward_pass(self, segments: Sequence[Segment]) -> None:
        for index in reversed(range(len(segments))):
            before = segments[index - 1] if index else None
            self._repeat(segments[index].length, partial(self._backward, segments[index], before))
        self._when = "the last reduction"
        with_backward = (each for each in segments if each.section.has_backward)
        self._buffers -= sum(self._lasting_gradients(each.section) * each.length for each in with_backward)
        for unit in self._footprint.outer_units:
            self._reduce(unit, activations=0)

    def micro_batch(self, segments: Sequence[Segment], is_first: bool, is_last: bool) -> Replayed:
        self._is_first, self._is_last, self._peak = is_first, is_last, _NO_PEAK
        self._forward_pass(segments)
        self._backward_pass(segments)
        if is_first:
            self._gradients += self._unmanaged_gradients
        self._all_gather_buffer = self._prefetch_buffer = self._reduce_buffer = self._activations = 0
        if is_last:
            self._buffers = 0
            self._update_peak(self._summed_gradients)
        else:
            self._buffers = sum(
                unit.weights * count
                for unit, count in self._footprint.unit_counts
                if defers_reduction(unit, self._settings)
            )
        return Replayed(self._peak, self._gradients, self._buffers)


def replay(
    footprint: Footprint, first: Sequence[Segment], later: Sequence[Segment], settings: Settings, micro_batches: int
) -> Iterator[Replayed]:
    """Peaks are above the parameters and the optimizer's state. `later` is for the micro-batches after the first."""
    step = _Replay(footprint, settings)
    split = list(_with_single_ends(with_settings(first, settings)))
    replayed = min(micro_batches, _MICRO_BATCHES_REPLAYED)
    for index in range(replayed):
        if index == 1 and later is not first:
            split = list(_with_single_ends(with_settings(later, settings)))
        yield step.micro_batch(split, is_first=index == 0, is_last=index == replayed - 1)
