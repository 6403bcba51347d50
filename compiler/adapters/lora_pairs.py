"""The weights that LoRA adds, under the names that peft gives them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from shardplan.compiler.adapters.initializers import distribution_for
from shardplan.compiler.adapters.positions import is_concatenated, position_mlp, position_vector
from shardplan.compiler.adapters.targets import ExpertMatrix
from shardplan.compiler.network import Weight, Wrapping
from shardplan.schemas.graph.modules import Linear
from shardplan.schemas.names import generalize
from shardplan.schemas.origins import Computed
from shardplan.schemas.spec.adapters import LanguageLora, PositionStrategy


@dataclass(frozen=True)
class LoraPair:
    """LoRA on one linear layer."""

    layer: Linear
    lora: LanguageLora
    widths: tuple[int, ...]
    """The rows of each part of a fused layer that gets its own A and B. Empty: the layer gets one pair."""
    same_input: tuple[Linear, ...]
    """The layers that share its A, itself included."""
    is_tied: bool
    """Its A and B are shared by all blocks."""

    @property
    def _position_strategy(self) -> PositionStrategy | None:
        return self.lora.position_strategy if self.is_tied else None

    @property
    def wrapping(self) -> Wrapping:
        name = self.layer.name
        b = (f"{name}.lora_B.default",)
        position = (f"{name}.lora_position.weight",)
        output_slices: tuple[str, ...] = b if self.widths else ()
        if self._position_strategy == "biasadd":
            output_slices += position
        return Wrapping(
            base=f"{name}.base_layer",
            inputs=(f"{name}.lora_A.default",),
            outputs=() if self.widths else b,
            input_slices=position if self._position_strategy == "add" else (),
            output_slices=output_slices,
        )

    def _across_blocks(self, name: str) -> str:
        return generalize(name) if self.is_tied else name

    def _input_weights(self, parts: int) -> Iterator[Weight]:
        """A, and the weights that concatenate a position to its input."""
        name, rank, strategy = self.layer.name, self.lora.rank, self._position_strategy
        fan_in = self.layer.inputs + rank if is_concatenated(strategy) else self.layer.inputs
        distribution = distribution_for(self.lora.init_a, fan_in, rank)
        yield Weight(f"{name}.lora_A.default.weight", (parts * rank, self.layer.inputs), distribution, trainable=True)
        if is_concatenated(strategy):
            yield Weight(f"{name}.lora_position.columns.weight", (parts * rank, rank), distribution, trainable=True)
            yield from position_mlp(f"{name}.lora_position", rank, strategy)

    def weights(self) -> Iterator[tuple[Hashable, Weight]]:
        """The layer's new weights, each with a key. Weights with the same key are tied."""
        layer, lora = self.layer, self.lora
        name = layer.name
        owner_of_a = self.same_input[0].name
        parts = len(self.widths) or 1
        for weight in self._input_weights(parts):
            key = (self._across_blocks(owner_of_a), weight.name.removeprefix(name))
            yield key, weight
        fan_out = sum(each.outputs for each in self.same_input) // parts
        distribution = distribution_for(lora.init_b, lora.rank, fan_out)
        b = Weight(f"{name}.lora_B.default.weight", (layer.outputs, lora.rank), distribution, trainable=True)
        yield self._across_blocks(b.name), b
        if strategy := self._position_strategy:
            width = {"add": layer.inputs, "biasadd": layer.outputs}.get(strategy, lora.rank)
            owner = name if strategy == "biasadd" else owner_of_a
            yield owner, position_vector(f"{name}.lora_position", width)
        if lora.dora:
            # The magnitude starts as the norm of each row of the adapted weight.
            magnitude = Weight(
                f"{name}.lora_magnitude_vector.default.weight", (layer.outputs,), Computed(), trainable=True
            )
            yield magnitude.name, magnitude


def expert_pairs(matrix: ExpertMatrix, lora: LanguageLora) -> Iterator[Weight]:
    """A and B for each expert, stacked on dim 0 so that expert parallelism splits them with the experts."""
    count = matrix.experts.count
    rank = lora.rank
    inputs, outputs = matrix.inputs, matrix.outputs
    yield Weight(
        f"{matrix.name}_lora_A", (count, rank, inputs), distribution_for(lora.init_a, inputs, rank), trainable=True
    )
    yield Weight(
        f"{matrix.name}_lora_B", (count, outputs, rank), distribution_for(lora.init_b, rank, outputs), trainable=True
    )
