"""Reduces a timeline to the few moments of each stage that can be a peak."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from shardplan.models.tracing.timeline import Buffer, SplitPoints, Timeline
from shardplan.schemas.graph.activations import LayerInput, Moment, StageTrace, Term, Usage
from shardplan.schemas.names import enclosing

T = TypeVar("T")
Tally = Counter[tuple[str, str]]
"""Bytes by part and by field of `Term`."""


def _undominated(items: Iterable[T], covers: Callable[[T, T], bool]) -> list[T]:
    kept: list[T] = []
    for item in items:
        if not any(covers(other, item) for other in kept):
            kept = [*(other for other in kept if not covers(item, other)), item]
    return kept


class Stages:
    """Stage 0 is what comes before the first traced block, and the last stage what comes after the last."""

    def __init__(self, timeline: Timeline, blocks: Sequence[str], split_points: SplitPoints) -> None:
        self._timeline, self._blocks, self._split_points = timeline, blocks, split_points
        self._turn = timeline.backward_from
        numbers = {block: number for number, block in enumerate(blocks, start=1)}
        self._born: list[list[Buffer]] = [[] for _ in range(len(blocks) + 2)]
        stage = 0
        for buffer in timeline.buffers:
            if block := enclosing(buffer.module, numbers):
                stage = numbers[block]
            elif stage == (len(blocks) if buffer.born < self._turn else 1):
                stage += 1 if buffer.born < self._turn else -1
            self._born[stage].append(buffer)
        # A stage's input counts as its own, and not as that of the stage which made it.
        self._handed = {stage: timeline.inputs[block] for block, stage in numbers.items() if block in timeline.inputs}
        if first_after := next((each for each in self._born[-1] if each.module in timeline.inputs), None):
            self._handed[len(blocks) + 1] = timeline.inputs[first_after.module]

    @property
    def stream(self) -> int:
        return self._handed[len(self._blocks)].size

    def _local(self, name: str, stage: int) -> str:
        prefix = f"{self._blocks[stage - 1]}." if 0 < stage <= len(self._blocks) else None
        return name.removeprefix(prefix) if prefix and name.startswith(prefix) else ""

    def _key(self, buffer: Buffer, stage: int) -> tuple[str, str]:
        is_kept = buffer.born < self._turn < buffer.died
        fields = {"weight": "gradients", "scores": "scores" if is_kept else "scratch"}
        return self._local(buffer.part, stage), fields.get(buffer.growth, "linear")

    def _sweep(self, stage: int, buffers: Iterable[Buffer], at: Sequence[Buffer]) -> Iterator[tuple[Buffer, Tally]]:
        """What is alive of `buffers` at the birth of each of `at`."""
        is_block = 0 < stage <= len(self._blocks)
        counted = [each for each in buffers if each.growth != "logits" and (is_block or each.growth != "weight")]
        changes = [(each.born, self._key(each, stage), each.size) for each in counted]
        changes += [(each.died, self._key(each, stage), -each.size) for each in counted]
        changes.sort(reverse=True)
        tally: Tally = Counter()
        for buffer in at:
            while changes and changes[-1][0] <= buffer.born:
                _, key, size = changes.pop()
                tally[key] += size
            yield buffer, +tally

    def _backward(self, stage: int, saved: list[Buffer], layers: Sequence[str]) -> tuple[Moment, ...]:
        own = [each for each in self._born[stage] if each.born >= self._turn]
        start = own[0].born if own else 0
        incoming = [
            each for each in self._timeline.buffers if self._turn <= each.born < start and each.growth != "weight"
        ]
        with_experts = [each.born for each in own if enclosing(each.module, self._split_points.experts)]
        moments, pending = [], len(layers)
        for buffer, tally in self._sweep(stage, saved + incoming + own, own):
            is_in_layer = buffer.module in layers
            pending = min(pending, layers.index(buffer.module)) if is_in_layer else pending
            moments.append((tally, pending + is_in_layer, buffer.born > max(with_experts, default=buffer.born)))
        kept = _undominated(
            moments, lambda one, other: one[0] >= other[0] and one[1] >= other[1] and one[2] == other[2]
        )
        return tuple(Moment(_usage(tally), waiting, is_past) for tally, waiting, is_past in kept)

    def _layer_inputs(self, stage: int, layers: Sequence[str]) -> Iterator[LayerInput]:
        inputs = self._timeline.inputs
        for buffer in {id(inputs[layer]): inputs[layer] for layer in layers}.values():
            if buffer.died < self._turn:
                readers = tuple(index for index, layer in enumerate(layers) if inputs[layer] is buffer)
                yield LayerInput(readers, Term(self._local(buffer.part, stage), buffer.size))

    def trace(self, stage: int) -> StageTrace:
        inputs = self._timeline.inputs
        made = [each for each in self._born[stage] if each.born < self._turn]
        given = [self._handed[stage]] if stage in self._handed else []
        saved = [each for each in given + made if each.died > self._turn and each is not self._handed.get(stage + 1)]
        logits = [each for each in made if each.growth == "logits"]
        forward = (tally for _, tally in self._sweep(stage, given + made, logits or made))
        layers = [name for name in inputs if name in self._split_points.linears and self._local(name, stage)]
        turn = Buffer(0, "linear", "", "", self._turn - 1)

        def kept_of(buffers: Iterable[Buffer]) -> Usage:
            return _usage(next(self._sweep(stage, buffers, [turn]))[1])

        return StageTrace(
            saved=kept_of(saved),
            forward=tuple(map(_usage, _undominated(forward, Counter.__ge__))),
            backward=self._backward(stage, saved, layers),
            keeps_input=any(each.died > self._turn for each in given),
            layers=tuple(self._local(layer, stage) for layer in layers),
            saved_before=tuple(kept_of(each for each in saved if each.born < inputs[layer].born) for layer in layers),
            inputs=tuple(self._layer_inputs(stage, layers)),
        )


def _usage(tally: Tally) -> Usage:
    parts = sorted({part for part, _ in tally})
    return tuple(Term(part, *(tally[part, field] for field in Term._fields[1:])) for part in parts)
