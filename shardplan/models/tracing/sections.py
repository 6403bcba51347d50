"""Reduces a timeline to the few moments of each section that can be a peak."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from shardplan.models.tracing.costly import Costly
from shardplan.models.tracing.timeline import Allocation, SplitPoints, Timeline
from shardplan.schemas.graph.activations import ON_SHARES, LayerInput, Moment, SectionTrace, Term, Usage
from shardplan.schemas.names import enclosing

T = TypeVar("T")
Tally = Counter[tuple[str, str]]
"""Bytes by part and by field of `Term`."""


class _BackwardMoment(NamedTuple):
    """A `Moment` whose usage is still a tally, so that two can be compared."""

    tally: Tally
    pending: int
    past_experts: bool

    def covers(self, other: "_BackwardMoment") -> bool:
        return self.tally >= other.tally and self.pending >= other.pending and self.past_experts == other.past_experts


def _undominated(items: Iterable[T], covers: Callable[[T, T], bool]) -> list[T]:
    """The items that no other item covers."""
    kept: list[T] = []
    for item in items:
        if not any(covers(other, item) for other in kept):
            kept = [*(other for other in kept if not covers(item, other)), item]
    return kept


class Sections:
    """Section 0 is what comes before the first traced block, and the last section what comes after the last."""

    def __init__(
        self, timeline: Timeline, blocks: Sequence[str], split_points: SplitPoints, costly: Sequence[Costly]
    ) -> None:
        self._costly = dict(enumerate(costly, start=1))
        self._timeline, self._blocks, self._split_points = timeline, blocks, split_points
        self._backward_from = timeline.backward_from
        numbers = {block: number for number, block in enumerate(blocks, start=1)}
        self._allocated_in: list[list[Allocation]] = [[] for _ in range(len(blocks) + 2)]
        section = 0
        for allocation in timeline.allocations:
            is_forward = allocation.allocated_at < self._backward_from
            if block := enclosing(allocation.module, numbers):
                section = numbers[block]
            elif is_forward and section == len(blocks):
                section += 1
            elif not is_forward and section == 1:
                section = 0
            self._allocated_in[section].append(allocation)
        # A section's input counts as its own, and not as that of the section which made it.
        self._section_inputs = {
            section: timeline.inputs[block] for block, section in numbers.items() if block in timeline.inputs
        }
        if first_after := next((each for each in self._allocated_in[-1] if each.module in timeline.inputs), None):
            self._section_inputs[len(blocks) + 1] = timeline.inputs[first_after.module]

    @property
    def stream(self) -> int:
        """The bytes of the hidden states that one block passes to the next."""
        return self._section_inputs[len(self._blocks)].size

    def _local(self, name: str, section: int) -> str:
        """The name relative to the section's block. Empty for a name outside it."""
        prefix = f"{self._blocks[section - 1]}." if 0 < section <= len(self._blocks) else None
        return name.removeprefix(prefix) if prefix and name.startswith(prefix) else ""

    def _key(self, allocation: Allocation, section: int) -> tuple[str, str]:
        is_kept = allocation.allocated_at < self._backward_from < allocation.freed_at
        fields = {"weight": "gradients", "scores": "scores" if is_kept else "scratch"}
        part = allocation.part if allocation.part == ON_SHARES else self._local(allocation.part, section)
        return part, fields.get(allocation.growth, "linear")

    def _sweep(
        self, section: int, allocations: Iterable[Allocation], at: Sequence[Allocation]
    ) -> Iterator[tuple[Allocation, Tally]]:
        """For each of `at`, the bytes of `allocations` that are alive just after it is allocated."""
        is_block = 0 < section <= len(self._blocks)
        counted = [each for each in allocations if each.growth != "logits" and (is_block or each.growth != "weight")]
        changes = [(each.allocated_at, self._key(each, section), each.size) for each in counted]
        changes += [(each.freed_at, self._key(each, section), -each.size) for each in counted]
        changes.sort(reverse=True)
        tally: Tally = Counter()
        for allocation in at:
            while changes and changes[-1][0] <= allocation.allocated_at:
                _, key, size = changes.pop()
                tally[key] += size
            yield allocation, +tally

    def _backward(self, section: int, saved: list[Allocation], layers: Sequence[str]) -> tuple[Moment, ...]:
        own = [each for each in self._allocated_in[section] if each.allocated_at >= self._backward_from]
        start = own[0].allocated_at if own else 0
        incoming = [
            each
            for each in self._timeline.allocations
            if self._backward_from <= each.allocated_at < start and each.growth != "weight"
        ]
        with_experts = [each.allocated_at for each in own if enclosing(each.module, self._split_points.experts)]
        moments = []
        pending = len(layers)
        for allocation, tally in self._sweep(section, saved + incoming + own, own):
            is_in_layer = allocation.module in layers
            if is_in_layer:
                pending = min(pending, layers.index(allocation.module))
            past_experts = bool(with_experts) and allocation.allocated_at > max(with_experts)
            moments.append(_BackwardMoment(tally, pending + 1 if is_in_layer else pending, past_experts))
        kept = _undominated(moments, _BackwardMoment.covers)
        return tuple(Moment(_usage(each.tally), each.pending, each.past_experts) for each in kept)

    def _layer_inputs(self, section: int, layers: Sequence[str]) -> Iterator[LayerInput]:
        inputs = self._timeline.inputs
        for allocation in {id(inputs[layer]): inputs[layer] for layer in layers}.values():
            if allocation.freed_at < self._backward_from:
                readers = tuple(index for index, layer in enumerate(layers) if inputs[layer] is allocation)
                yield LayerInput(readers, Term(self._local(allocation.part, section), allocation.size))

    def trace(self, section: int) -> SectionTrace:
        inputs = self._timeline.inputs
        made = [each for each in self._allocated_in[section] if each.allocated_at < self._backward_from]
        given = [self._section_inputs[section]] if section in self._section_inputs else []
        saved = [
            each
            for each in given + made
            if each.freed_at > self._backward_from and each is not self._section_inputs.get(section + 1)
        ]
        logits = [each for each in made if each.growth == "logits"]
        forward = (tally for _, tally in self._sweep(section, given + made, logits or made))
        layers = [name for name in inputs if name in self._split_points.linears and self._local(name, section)]
        end_of_forward = Allocation(size=0, growth="linear", module="", part="", allocated_at=self._backward_from - 1)

        def kept_of(allocations: Iterable[Allocation]) -> Usage:
            _, tally = next(self._sweep(section, allocations, [end_of_forward]))
            return _usage(tally)

        def all_of(allocations: Iterable[Allocation]) -> Usage:
            tally: Tally = Counter()
            for each in allocations:
                part, _ = self._key(each, section)
                tally[part, "linear"] += each.size
            return _usage(tally)

        costly = self._costly.get(section)
        return SectionTrace(
            saved=kept_of(saved),
            forward=tuple(map(_usage, _undominated(forward, Counter.__ge__))),
            backward=self._backward(section, saved, layers),
            keeps_input=any(each.freed_at > self._backward_from for each in given),
            layers=tuple(self._local(layer, section) for layer in layers),
            saved_before=tuple(
                kept_of(each for each in saved if each.allocated_at < inputs[layer].allocated_at) for layer in layers
            ),
            inputs=tuple(self._layer_inputs(section, layers)),
            costly=all_of(costly.reached) if costly else None,
            last_product=all_of(costly.unreached) if costly else (),
        )


def _usage(tally: Tally) -> Usage:
    parts = sorted({part for part, _ in tally})
    return tuple(Term(part, *(tally[part, field] for field in Term._fields[1:])) for part in parts)
