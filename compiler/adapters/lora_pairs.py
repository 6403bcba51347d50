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
from shardplan.schemas.spec.adapters import LanguageLora


@dataclass(frozen=True)
class Pair:
    """LoRA on one linear layer."""

    layer: Linear
    lora: LanguageLora
    widths: tuple[int, ...]
    """Of the parts that get factors of their own; empty for a layer that is adapted whole."""
    same_input: tuple[Linear, ...]
    """The layers that share its A, itself included."""
    is_tied: bool

    @property
    def wrapping(self) -> Wrapping:
        name, strategy = self.layer.name, self.is_tied and self.lora.position_strategy
        b, position = (f"{name}.lora_B.default",), (f"{name}.lora_position.weight",)
        return Wrapping(
            base=f"{name}.base_layer",
            inputs=(f"{name}.lora_A.default",),
            outputs=() if self.widths else b,
            input_slices=position if strategy == "add" else (),
            output_slices=(*(b if self.widths else ()), *(position if strategy == "biasadd" else ())),
        )

    def _across_blocks(self, name: str) -> str:
        return generalize(name) if self.is_tied else name

    def weights(self) -> Iterator[tuple[Hashable, Weight]]:
        """Each with a key that it has in common with the weights it is tied to."""
        layer, lora, name, leader = self.layer, self.lora, self.layer.name, self.same_input[0].name
        strategy, parts = lora.position_strategy if self.is_tied else None, len(self.widths) or 1
        a_draw = distribution_for(lora.init_a, layer.inputs + lora.rank * is_concatenated(strategy), lora.rank)
        b_draw = distribution_for(lora.init_b, lora.rank, sum(each.outputs for each in self.same_input) // parts)
        with_a = [Weight(f"{name}.lora_A.default.weight", (parts * lora.rank, layer.inputs), a_draw, trainable=True)]
        if is_concatenated(strategy):
            columns = (parts * lora.rank, lora.rank)
            with_a.append(Weight(f"{name}.lora_position.columns.weight", columns, a_draw, trainable=True))
            with_a += position_mlp(f"{name}.lora_position", lora.rank, strategy)
        yield from (((self._across_blocks(leader), each.name.removeprefix(name)), each) for each in with_a)
        b = Weight(f"{name}.lora_B.default.weight", (layer.outputs, lora.rank), b_draw, trainable=True)
        yield self._across_blocks(b.name), b
        if strategy:
            width = {"add": layer.inputs, "biasadd": layer.outputs}.get(strategy, lora.rank)
            yield (name if strategy == "biasadd" else leader), position_vector(f"{name}.lora_position", width)
        if lora.dora:
            # It starts as the norm of each row of the adapted weight.
            magnitude = Weight(
                f"{name}.lora_magnitude_vector.default.weight", (layer.outputs,), Computed(), trainable=True
            )
            yield magnitude.name, magnitude


def expert_pairs(matrix: ExpertMatrix, lora: LanguageLora) -> Iterator[Weight]:
    """Stacked like the experts, so that expert parallelism splits them alike."""
    count, rank, inputs, outputs = matrix.experts.count, lora.rank, matrix.inputs, matrix.outputs
    yield Weight(
        f"{matrix.name}_lora_A", (count, rank, inputs), distribution_for(lora.init_a, inputs, rank), trainable=True
    )
    yield Weight(
        f"{matrix.name}_lora_B", (count, outputs, rank), distribution_for(lora.init_b, rank, outputs), trainable=True
    )
