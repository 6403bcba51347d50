"""Runs each kernel forward and backward at the model's own shapes, beside its plain formula in fp32.

Each function returns what is wrong, or None. None of them involves another rank.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate, product

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, linear

from shardplan.runtime.fp8 import multiply_in_fp8
from shardplan.runtime.grouped_experts import EXPERT_MATMULS
from shardplan.runtime.tensors import TORCH_DTYPES, linear_on_meta
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.device_checks import AttentionShape
from shardplan.schemas.plan.forward import ChunkedLoss
from shardplan.training.kernels.attention import PackedAttention
from shardplan.training.kernels.attention_formula import AttentionTerms, attention_formula
from shardplan.training.kernels.cross_entropy import ChunkedHead
from shardplan.training.kernels.flash_versions import flash_attention

# Of the worst row. Rounding to bf16 gives a fifth of its limit, and TF32 a fifth of that for fp32.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float32: 5e-3}
_FP8_TOLERANCE = 0.15
# Examples that start and end inside the kernels' tiles, one of them a single token.
LENGTHS = (300, 1, 77, 130)
_WINDOW = 100
_SOFT_CAP = 2.0
_LOSS_ROWS, _LOSS_WIDTH = 67, 64
_MOST_EXPERT_ELEMENTS = 2**26
_ROWS_BY_EXPERT = (37, 0, 1, 130)

Function = Callable[..., torch.Tensor]


def _worst_row_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative to the row, or to a typical row if that is larger. An error in a few rows would vanish in a total."""
    found, expected = (torch.atleast_2d(each).flatten(1).float() for each in (found, expected))
    sizes = expected.norm(dim=1)
    errors = (found - expected).norm(dim=1) / sizes.clamp(min=sizes.square().mean().sqrt())
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def _results(function: Function, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    leaves = {name: each.detach().requires_grad_() for name, each in inputs.items()}
    output = function(**leaves)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(output)
    # A kernel that leaves a part of a gradient unwritten gets this memory from the allocator.
    poison = [torch.full_like(each, torch.nan) for each in leaves.values()]
    del poison
    gradients = torch.autograd.grad(output, list(leaves.values()), upstream)
    return {"output": output.detach()} | {
        f"{name} gradient": each for name, each in zip(leaves, gradients, strict=True)
    }


def difference(
    kernel: Function, formula: Function, inputs: Mapping[str, torch.Tensor], tolerance: float | None = None
) -> str | None:
    tolerance = tolerance or _TOLERANCES[next(iter(inputs.values())).dtype]
    found = _results(kernel, inputs)
    expected = _results(formula, {name: each.float() for name, each in inputs.items()})
    for name in expected:
        if (error := _worst_row_error(found[name], expected[name])) > tolerance:
            return f"its {name} is off by {error:.0%}" if error < torch.inf else f"its {name} is not finite"
    return None


def random_inputs(plan: Plan, device: torch.device) -> Callable[..., torch.Tensor]:
    return partial(torch.randn, device=device, dtype=TORCH_DTYPES[plan.dtypes.compute])


def _attention_problem(plan: Plan, device: torch.device, shape: AttentionShape, window: int | None) -> str | None:
    terms, random, tokens = plan.device_checks.attention_terms, random_inputs(plan, device), sum(LENGTHS)
    options = {"sliding_window": window, "softcap": _SOFT_CAP if "soft_cap" in terms else None}
    inputs = {
        "query": random(tokens, shape.heads, shape.head_dim),
        "key": random(tokens, shape.kv_heads, shape.head_dim),
        "value": random(tokens, shape.kv_heads, shape.value_dim),
    }
    if "sinks" in terms:
        inputs["sinks"] = random(shape.heads) + 2

    def kernel(sinks: torch.Tensor | None = None, **tensors: torch.Tensor) -> torch.Tensor:
        attention = PackedAttention(plan.forward.attention)
        attention.begin(LENGTHS, device)
        query, key, value = (each[None].transpose(1, 2) for each in tensors.values())
        return attention(nn.Identity(), query, key, value, None, s_aux=sinks, **options)[0][0]

    def formula(sinks: torch.Tensor | None = None, **tensors: torch.Tensor) -> torch.Tensor:
        with_sinks = AttentionTerms.of(tensors["query"], options | {"s_aux": sinks})
        examples = zip(*(each[None].transpose(1, 2).split(LENGTHS, dim=2) for each in tensors.values()), strict=True)
        return torch.cat([attention_formula(query, key, value, with_sinks)[0] for query, key, value in examples])

    return difference(kernel, formula, inputs)


def attention_problem(plan: Plan, device: torch.device) -> str | None:
    if plan.forward.attention in ("sdpa", "eager"):  # the model's own
        return None
    cases = product(plan.device_checks.attention_shapes, (None, _WINDOW))
    with flash_attention(plan.forward.flash_version):
        return next(filter(None, (_attention_problem(plan, device, *case) for case in cases)), None)


def loss_problem(plan: Plan, device: torch.device) -> str | None:
    """The head's matmuls are torch's own, so a narrow head will do."""
    settings, random, vocabulary = plan.forward.loss, random_inputs(plan, device), plan.model.vocab_size
    assert isinstance(settings, ChunkedLoss)
    scale, cap = settings.transform.scale, settings.transform.cap
    targets = torch.linspace(0, vocabulary - 1, _LOSS_ROWS, device=device).long()

    def kernel(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return ChunkedHead(weight, None, settings, None).cross_entropy(hidden, targets)

    def formula(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        logits = linear(hidden, weight) * scale
        return cross_entropy(logits if cap is None else cap * torch.tanh(logits / cap), targets, reduction="sum")

    # Logits of about 2, so that the softmax is neither flat nor a single peak.
    weight = random(vocabulary, _LOSS_WIDTH) * (2 / scale / _LOSS_WIDTH**0.5)
    return difference(kernel, formula, {"hidden": random(_LOSS_ROWS, _LOSS_WIDTH), "weight": weight})


def _expert_shapes(plan: Plan) -> Iterator[tuple[int, ...]]:
    experts = set(plan.layout.grouped_experts)
    for planned in plan.layout.parameters:
        shape = planned.unpacked or planned.shape
        if len(shape) == 3 and planned.origin.base_name and parent_of(planned.name) in experts:
            count, outputs, inputs = shape
            yield min(count, max(_MOST_EXPERT_ELEMENTS // (outputs * inputs), 4)), outputs, inputs


def _experts_problem(plan: Plan, device: torch.device, shape: tuple[int, ...], is_transposed: bool) -> str | None:
    random = random_inputs(plan, device)
    counts = [_ROWS_BY_EXPERT[expert % len(_ROWS_BY_EXPERT)] for expert in range(shape[0])]
    ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32).to(device)

    def kernel(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return EXPERT_MATMULS[plan.forward.expert_matmul](rows, weight.mT if is_transposed else weight, ends)

    def formula(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        matrices = (weight.mT if is_transposed else weight).unbind()
        return torch.cat([linear(*each) for each in zip(rows.split(counts), matrices, strict=True)])

    width = shape[1] if is_transposed else shape[2]
    return difference(kernel, formula, {"rows": random(sum(counts), width), "weight": random(shape)})


def experts_problem(plan: Plan, device: torch.device) -> str | None:
    """Some experts get no row, and must then get a gradient of zero. Models store their matrices either way round."""
    cases = product(dict.fromkeys(_expert_shapes(plan)), (False, True))
    return next(filter(None, (_experts_problem(plan, device, *case) for case in cases)), None)


def _fp8_problem(plan: Plan, device: torch.device, shape: tuple[int, ...]) -> str | None:
    random, layer = random_inputs(plan, device), linear_on_meta(shape[1], shape[0])
    multiply_in_fp8([layer], emulate=device.type == "cpu")

    def kernel(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = functional_call(layer, {"weight": weight}, (rows,))
        return output

    inputs = {"rows": random(sum(LENGTHS), shape[1]), "weight": random(shape)}
    return difference(kernel, lambda rows, weight: linear(rows, weight), inputs, _FP8_TOLERANCE)


def fp8_problem(plan: Plan, device: torch.device) -> str | None:
    names = {f"{layer}.weight" for layer in plan.fp8_layers}
    shapes = (each.unpacked or each.shape for each in plan.layout.parameters if each.origin.base_name in names)
    return next(filter(None, (_fp8_problem(plan, device, shape) for shape in dict.fromkeys(shapes))), None)
