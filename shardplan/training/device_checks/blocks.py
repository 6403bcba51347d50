"""Runs the model's first blocks, sharded as the plan says and with random weights, both compiled and plain."""

import math
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import nn

from shardplan.data.examples import Example
from shardplan.data.preferences import Preference, sample_preference
from shardplan.runtime.activation_checkpointing import apply_checkpointing
from shardplan.runtime.adapters.quantized_experts import QuantizedExperts
from shardplan.runtime.adapters.quantized_linear import QuantizedLinear
from shardplan.runtime.apply import parallelize
from shardplan.runtime.building.language_model import build_language_model
from shardplan.runtime.compat.torch import compile_whole, eager_random_numbers, local
from shardplan.runtime.parallel.experts import routing_evenly
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.tensors import parameters_by_name, slices
from shardplan.runtime.torch_compile import apply_compile
from shardplan.runtime.weights.loading import ReadShard, fill_parameters
from shardplan.schemas.names import enclosing, leaf_of, parent_of
from shardplan.schemas.objectives import OnPreferences
from shardplan.schemas.plan import Backend, Plan
from shardplan.schemas.plan.layout import Layout, PlannedParameter, SequenceSplit
from shardplan.training.objectives import token_objective
from shardplan.training.objectives.tokens import TokenObjective

# Compiled code rounds at other places, and a gradient has been through every block twice.
_TOLERANCES = {"fp32": 0.01, "bf16": 0.1, "fp8": 0.3}
# A gradient that is zero but for rounding is compared with this share of the total norm.
_SMALLEST_SHARE = 0.01
_LENGTHS = (150, 37, 75)
# The fields of a layout that wrap the blocks' forward passes.
_WRAPPING = ("compiled", "checkpointed", "selectively_checkpointed", "offloaded")


def require_compiler(device: torch.device) -> None:
    """Raises if nothing can be compiled here, as without a C compiler. A block would only log that."""
    compile_whole(lambda values: values.sin() + 1)(torch.ones(8, device=device))


def _first_blocks(layout: Layout, count: int) -> Layout:
    kept, dropped = layout.compiled[:count], set(layout.compiled[count:])
    # The last block here is checkpointed as the model's last one is, which may differ from the first ones.
    stands_for = dict(zip(kept, (*kept[:-1], *layout.compiled[-1:]), strict=True))
    ties = (tuple(name for name in tie if not enclosing(name, dropped)) for tie in layout.ties)
    sequence = layout.sequence and SequenceSplit(**layout.sequence.fields_except("blocks"), blocks=kept)
    return Layout(
        **layout.fields_except("parameters", "ties", "sequence", "pipeline", *_WRAPPING),
        sequence=sequence,
        parameters=tuple(each for each in layout.parameters if not enclosing(each.name, dropped)),
        ties=tuple(filter(None, ties)),
        compiled=kept,
        checkpointed=tuple(name for name in kept if stands_for[name] in layout.checkpointed),
        selectively_checkpointed=tuple(name for name in kept if stands_for[name] in layout.selectively_checkpointed),
    )


def _random_shards(model: nn.Module, layout: Layout, ranks: Ranks, head_dims: set[int]) -> ReadShard:
    """Drawn on the device, which takes no time."""
    shapes = (each.unpacked or each.shape for each in layout.parameters)
    expert_counts = {shape[0] for shape in shapes if len(shape) == 3 and shape[1] > 1}

    def read(planned: PlannedParameter) -> torch.Tensor:
        box, shape = planned.box(layout.mesh, ranks.coordinates), planned.unpacked or planned.shape
        layer = model.get_submodule(parent_of(planned.name))
        if isinstance(layer, QuantizedExperts) and planned.unpacked:
            experts, columns = box
            matrices = torch.randn(len(experts), *shape[1:], device=ranks.device, dtype=layer.rounded_to)
            matrices.mul_(0.5 / max(shape[-1], 16) ** 0.5)
            packed = layer.pack(leaf_of(str(planned.origin.base_name)), matrices, ranks.device)
            return packed[:, columns.start : columns.stop]
        noise = torch.randn(planned.unpacked or tuple(map(len, box)), device=ranks.device)
        if len(shape) < 2:
            # Some models do not scale their scores. Queries and keys of full size would make those chaotic.
            size = 0.25 if shape and shape[0] in head_dims else 1
            return noise.mul_(0.1).add_(0 if "bias" in leaf_of(planned.name) else 1).mul_(size)
        # A router of zeros makes the same choices however its input was rounded.
        is_router = len(shape) == 2 and shape[0] in expert_counts
        values = noise.mul_(0 if is_router else 0.5 / max(shape[-1], 16) ** 0.5)
        return layer.pack(values)[slices(box)] if isinstance(layer, QuantizedLinear) and planned.unpacked else values

    return read


def _examples(plan: Plan) -> list[Example] | list[Preference]:
    lengths = [min(length, plan.training.max_length) for length in _LENGTHS]
    rows = ([(7 * place + length) % plan.model.vocab_size for place in range(length)] for length in lengths)
    if isinstance(plan.objective, OnPreferences):
        return [sample_preference(Example(row, row), plan.training.sequences) for row in rows]
    examples = [Example(row, row, score=0.0) for row in rows]
    return examples[:1] if plan.forward.batching == "single" else examples


class FirstBlocks:
    """The model without its later blocks. Every method is a collective. In a pipeline, every rank runs these."""

    def __init__(self, plan: Plan, plan_folder: Path, ranks: Ranks) -> None:
        self._plan, self._device = plan, ranks.device
        self._layout = layout = _first_blocks(plan.layout, plan.device_checks.blocks)
        self._model, _ = build_language_model(plan, plan_folder)
        plain = Plan(
            **plan.fields_except("layout", "backend"),
            layout=Layout(
                **plan.layout.fields_except("sequence", "pipeline", *_WRAPPING),
                checkpointed=(),
                sequence=layout.sequence,
            ),
            backend=Backend(**plan.backend.fields_except("prefetches_experts")),
        )
        parallelize(self._model, plain, ranks, run_tokens=0)
        for name in plan.layout.compiled[len(layout.compiled) :]:
            delattr(self._model.get_submodule(parent_of(name)), leaf_of(name))
        torch.manual_seed(0)
        head_dims = {each.head_dim for each in plan.device_checks.attention_shapes}
        fill_parameters(self._model, layout, ranks, _random_shards(self._model, layout, ranks, head_dims))
        self._trained = {name: each for name, each in parameters_by_name(self._model).items() if each.requires_grad}
        self._objective: TokenObjective = token_objective(self._model, plan, ranks)
        self._expected = self._gradients()
        after_pass = torch.rand(4, device=self._device)
        torch.manual_seed(0)
        self._has_dropout = not torch.equal(after_pass, torch.rand(4, device=self._device))

    def _gradients(self) -> dict[str, torch.Tensor]:
        torch.manual_seed(0)
        batch = self._objective.collate(_examples(self._plan), self._device)
        with routing_evenly(), self._objective(batch, self._plan.training.router_loss is not None) as losses:
            losses.summed.backward()
        gradients = {name: local(each.grad) for name, each in self._trained.items() if each.grad is not None}
        for parameter in self._trained.values():
            parameter.grad = None
        return gradients

    def compiled_problem(self) -> str | None:
        """Without dropout this compiles the run's own graphs, which the run then finds in the cache."""
        apply_compile(self._model, self._layout, run_tokens=self._layout.compile_from_tokens)
        apply_checkpointing(self._model, self._layout)
        with eager_random_numbers() if self._has_dropout else nullcontext():
            found = self._gradients()
        sizes = {name: float(each.norm()) for name, each in self._expected.items()}
        floor = max(_SMALLEST_SHARE * math.hypot(*sizes.values()), 1e-30)
        for name, expected in self._expected.items():
            error = float((found.get(name, 0) - expected).norm()) / max(sizes[name], floor)
            if not error <= _TOLERANCES[self._plan.dtypes.matmul]:
                return f"the gradient of {name} is off by {error:.0%}"
        return None

    def free(self) -> None:
        """Compiled code may keep the modules alive, so their memory is given back by hand."""
        for tensor in (*map(local, self._model.parameters()), *self._expected.values()):
            if tensor.untyped_storage().resizable():  # pinned memory is not
                tensor.untyped_storage().resize_(0)
