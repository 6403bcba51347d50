"""Which layers each stage of a pipeline has."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise

from shardplan.schemas.serving.shape import (
    COMPRESSED,
    DENSE,
    EXPERTS,
    FULL,
    INDEXED,
    RECURRENT,
    WINDOW,
    CompressedAttention,
    GroupedAttention,
    ServingShape,
)


@dataclass(frozen=True)
class ServingStage:
    """The number of layers of each kind."""

    full: int
    window: int
    indexed: int
    recurrent: int
    dense: int
    experts: int
    tokens_per_entry: tuple[int, ...] = ()
    """The compression ratio of each layer that has one."""
    is_first: bool = True
    is_last: bool = True

    @property
    def attention(self) -> int:
        return self.full + self.window


def depth_of(shape: ServingShape) -> int:
    """0 if the order of the layers is not known."""
    return len(shape.layer_kinds.split())


def whole_model(shape: ServingShape) -> ServingStage:
    attention = shape.attention
    layers = attention.layers if attention else 0
    window = min(layers, attention.window_layers) if isinstance(attention, GroupedAttention) else 0
    return ServingStage(
        full=layers - window,
        window=window,
        indexed=shape.layer_kinds.count(INDEXED) if shape.layer_kinds else layers,
        recurrent=shape.recurrent.layers if shape.recurrent else 0,
        dense=shape.dense.layers if shape.dense else 0,
        experts=shape.experts.layers if shape.experts else 0,
        tokens_per_entry=attention.tokens_per_entry if isinstance(attention, CompressedAttention) else (),
    )


def stages_of(shape: ServingShape, count: int, spares_last: bool) -> list[ServingStage]:
    """Layers that do not divide go to the last stages, or with `spares_last` to those before the very last."""
    whole = whole_model(shape)
    if count == 1:
        return [whole]
    kinds = shape.layer_kinds.split()
    each, remainder = divmod(len(kinds), count)
    end = count - spares_last
    sizes = [each + (end - remainder <= index < end) for index in range(count)]
    stages = []
    ratios = whole.tokens_per_entry
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        layers = Counter("".join(kinds[start:stop]))
        window = layers[WINDOW] if whole.window else 0
        stages.append(
            ServingStage(
                full=layers[FULL] + layers[WINDOW] - window,
                window=window,
                indexed=layers[INDEXED],
                recurrent=layers[RECURRENT],
                dense=layers[DENSE],
                experts=layers[EXPERTS],
                tokens_per_entry=ratios[: layers[COMPRESSED]],
                is_first=start == 0,
                is_last=stop == len(kinds),
            )
        )
        ratios = ratios[layers[COMPRESSED] :]
    return stages
