"""The operators whose results selective checkpointing keeps: attention, the base layers' matmuls, and reductions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from shardplan.runtime.compat.operators import argument_named
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan.layout import Layout

Matrices = tuple[tuple[int, int], ...]
"""The inputs and outputs of each weight matrix whose products are kept."""

# For each, the place of the rows among its arguments. The matrix follows them.
MATMULS = {
    "aten::mm": 0,
    "aten::addmm": 1,
    "aten::_scaled_mm": 0,
    "aten::_grouped_mm": 0,
    "transformers::grouped_mm_fallback": 0,
    "shardplan::lora_linear": 0,
}
ATTENTION = {
    "torch_attn::_varlen_attn",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_cudnn_attention",
}
REDUCTIONS = {"_c10d_functional::all_reduce", "_c10d_functional::reduce_scatter_tensor"}


def base_matrices(layout: Layout, with_rowwise: bool = True) -> Matrices:
    """As one rank multiplies by them. An adapter's matrices are thin, so their products are cheap to recompute."""
    styles = {each.name: each.style for each in layout.tensor_styles}
    matrices = set()
    for parameter in layout.parameters:
        shape = parameter.unpacked or parameter.shape
        if len(shape) < 2 or not parameter.origin.base_name:
            continue
        outputs, inputs = shape[-2:]
        style = styles.get(parent_of(parameter.name), "")
        if style.startswith("colwise"):
            matrices.add((inputs, outputs // layout.mesh.tensor))
        elif not style.startswith("rowwise"):
            matrices |= {(inputs, outputs), (outputs, inputs)}  # some layers store the transpose
        elif with_rowwise:
            matrices.add((inputs // layout.mesh.tensor, outputs))
    return tuple(sorted(matrices))


def name_of(operator: Any) -> str:
    name: str = operator.name()
    return name.partition(".")[0]


def is_costly(matrices: Matrices, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    name = name_of(operator)
    if name in ATTENTION:
        # Skipping a call that draws random numbers would change the masks of every later dropout.
        return not argument_named("dropout_p", operator, args, kwargs)
    if name not in MATMULS:
        return False
    rows, matrix = args[MATMULS[name] : MATMULS[name] + 2]
    inputs = rows.shape[-1]
    outputs = matrix.shape[-1] if matrix.shape[-2] == inputs else matrix.shape[-2]
    return (inputs, outputs) in matrices


def contexts_in_graph(matrices: Matrices) -> Callable[[], Any]:
    """A `context_fn` for a checkpoint that is compiled with its block."""

    def policy(_: object, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        is_kept = name_of(operator) in REDUCTIONS or is_costly(matrices, operator, args, kwargs)
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    # Not a `partial`: compiled code would take the widths among its arguments for variables, and refuse it.
    return lambda: create_selective_checkpoint_contexts(policy)
