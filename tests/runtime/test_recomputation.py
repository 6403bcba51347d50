"""Selective checkpointing and offloaded activations change no gradient, and do what they are for."""

from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from shardplan import apply_plan
from shardplan.models.tracing.live_bytes import LiveBytes
from shardplan.runtime import activation_offload
from shardplan.runtime.activation_offload import apply_offload
from shardplan.runtime.compat.collectives import all_reduce
from shardplan.runtime.compat.operators import is_wrapper
from shardplan.runtime.compat.torch import TorchDispatchMode, eager_random_numbers, local
from shardplan.runtime.costly_operators import ATTENTION, MATMULS, REDUCTIONS, base_matrices, is_costly, name_of
from shardplan.runtime.grouped_experts import moved
from shardplan.runtime.selective_checkpointing import contexts
from shardplan.training.objectives import objective_for
from tests.compiling import compiling_with
from tests.jobs import LORA, assert_matches_one_process, plan_for, write_config
from tests.runtime.test_compiled_blocks import LOSS_GRAPHS, as_on_a_gpu, forward_and_backward

SHARD, TENSOR, EXPERT = {"shard": 2}, {"tensor": 2}, {"shard": 2, "expert": 2}
QLORA = LORA | {"scheme": "qlora"}
SELECTIVE, WHOLE = {"activation_checkpointing": "selective"}, {"activation_checkpointing": True}
OFFLOAD = {"activation_offload": True}
# Its blocks add to a linear layer's result in place.
FALCON = {"model_type": "falcon", "vocab_size": 256, "hidden_size": 32, "num_attention_heads": 4}
WIDTH = 16


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Counting(TorchDispatchMode):
    """Counts the operators that really run: a mode inside this one does not pass on those that it answers."""

    supports_higher_order_operators = True

    def __init__(self, matrices):
        super().__init__()
        self.counts, self._matrices = Counter(), matrices

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(map(is_wrapper, types)):
            return NotImplemented
        self.counts[name_of(func)] += 1
        self.counts["base products"] += name_of(func) in MATMULS and is_costly(self._matrices, func, args, {})
        return func(*args, **(kwargs or {}))


def gradients_of(function, *, selective):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    rows = torch.randn(5, WIDTH, requires_grad=True)
    context_fn = partial(contexts, ((WIDTH, WIDTH),), is_compiled=False)
    run = partial(checkpoint, function, use_reentrant=False, context_fn=context_fn) if selective else function
    run(rows, *layers).square().sum().backward()
    return [rows.grad, *(each.grad for each in layers.parameters())]


def changed_in_place(rows, first, second, third):
    hidden = first(rows)
    hidden[:, :4] += rows[:, :4]
    return third(second(hidden.sin()).mul_(3).tanh())


def updated_then_changed(rows, first, second, third):
    hidden = first(rows).addmm_(rows[:, :2], second.weight[:2])
    return third(second(hidden.mul_(2).sin()).addmm_(rows[:, :2], first.weight[:2]).sin())


def with_dropout(rows, first, second, third):
    heads = first(rows).view(1, 1, -1, WIDTH)
    attended = scaled_dot_product_attention(heads, heads, heads).view_as(rows)
    return third(dropout(second(dropout(attended, 0.5)), 0.5))


@pytest.mark.parametrize("function", [changed_in_place, updated_then_changed, with_dropout])
def test_kept_results_give_the_plain_gradients(function):
    found, expected = (gradients_of(function, selective=each) for each in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_attention_that_draws_random_numbers_is_run_again():
    attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
    assert is_costly((), attention, (None, None, None, None, True), {})
    assert not is_costly((), attention, (None, None, None, None, True, 0.1), {})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel", "adapter", "train"),
    [
        ("llama", SHARD, LORA, SELECTIVE | OFFLOAD),
        ("qwen3", TENSOR, None, SELECTIVE),
        ("qwen3_moe", EXPERT, None, SELECTIVE | {"router_loss": {}}),
        ("qwen3_moe", TENSOR | {"expert": 2}, None, OFFLOAD),
        slow("llama", SHARD, QLORA, SELECTIVE),
        slow("llama", SHARD, QLORA, OFFLOAD),
        slow("llama", TENSOR, LORA, SELECTIVE | OFFLOAD),
        slow("llama", SHARD, LORA | {"dora": True}, SELECTIVE),
        slow("tied_llama", {"replicate": 2}, None, WHOLE | OFFLOAD),
        slow("granitemoe", EXPERT, LORA, SELECTIVE | OFFLOAD),
        slow(FALCON | {"num_hidden_layers": 2}, SHARD, None, SELECTIVE),
        *(slow(model, SHARD, None, SELECTIVE | OFFLOAD) for model in ("gpt2", "gemma2", "gpt_oss", "bloom", "mamba")),
    ],
)
def test_matches_one_process(model, parallel, adapter, train):
    def require_the_jobs_kind(plan):
        assert bool(plan.layout.selectively_checkpointed) == (train.get("activation_checkpointing") == "selective")
        assert bool(plan.layout.offloaded) == ("activation_offload" in train)
        return plan

    assert_matches_one_process(model, parallel, adapter=adapter, train=train, edit=require_the_jobs_kind)


def one_pass(folder, parallel, adapter, train, edit):
    """Its gradients, and how many matmuls, attention kernels and all-reduces it ran."""
    sharded = apply_plan(edit(plan_for(folder, parallel, init="random", adapter=adapter, train=train)), folder)
    objective = objective_for(sharded)
    forward_and_backward(sharded, objective, (7, 12))  # or the operators of tracing would count
    for parameter in sharded.trainable.values():
        parameter.grad = None
    torch.manual_seed(0)
    with Counting(base_matrices(sharded.plan.layout)) as counting:
        forward_and_backward(sharded, objective, (7, 12))
    kinds = {"matmuls": {*MATMULS, "aten::addmm_"}, "attention": ATTENTION, "all-reduces": REDUCTIONS}
    kinds["base products"] = {"base products"}
    costly = {kind: sum(counting.counts[name] for name in names) for kind, names in kinds.items()}
    return {name: local(each.grad) for name, each in sharded.trainable.items()}, costly


def three_ways(tmp_path, model, parallel, adapter, compiles=False, edit=lambda plan: plan):
    folder = tmp_path / str(torch.distributed.get_rank())
    write_config(folder / "model", model)
    ways = ({}, SELECTIVE | OFFLOAD | {"compile": compiles}, WHOLE)
    passes = (one_pass(folder, parallel, adapter, train, edit) for train in ways)
    (expected, plain), (found, selective), (_, whole) = passes
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-5 * gradient.norm(), name
    return plain, selective, whole


DROPPING = LORA | {"dropout": 0.5, "init_b": "normal"}


@pytest.mark.ranks(2)
def test_no_matmul_attention_or_reduction_runs_twice(tmp_path):
    plain, selective, whole = three_ways(tmp_path, "llama", TENSOR, None)
    assert selective == plain, (selective, plain)
    assert all(whole[name] > count for name, count in plain.items())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("adapter", [DROPPING, slow(DROPPING | {"scheme": "qlora"})])
def test_only_the_adapters_matmuls_run_twice_and_with_the_same_masks(tmp_path, adapter):
    plain, selective, whole = three_ways(tmp_path, "llama", SHARD, adapter)
    assert plain["matmuls"] < selective["matmuls"] < whole["matmuls"]
    assert plain["base products"] == selective["base products"]


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    ("model", "parallel", "adapter", "is_one_graph"),
    [
        ("llama", TENSOR, None, True),
        ("llama", SHARD, DROPPING, True),
        ("llama", SHARD, QLORA, True),
        ("llama", SHARD, LORA, False),
        ("qwen3_moe", EXPERT, None, True),
    ],
)
def test_compiled_blocks_keep_their_products(tmp_path, backend, model, parallel, adapter, is_one_graph):
    edit = as_on_a_gpu if is_one_graph else lambda plan: plan
    with compiling_with(backend), eager_random_numbers():
        plain, selective, whole = three_ways(tmp_path, model, parallel, adapter, True, edit)
        assert counters["stats"]["unique_graphs"] > LOSS_GRAPHS
        # A compiled graph runs some quantised layers twice even without checkpointing.
        _, compiled = one_pass(tmp_path / str(dist.get_rank()), parallel, adapter, {"compile": True}, edit)
    repeated = selective["base products"] - compiled["base products"]
    by_whole_blocks = whole["base products"] - plain["base products"]
    assert repeated < by_whole_blocks / 2, (plain, compiled, selective, whole)
    assert selective["attention"] == plain["attention"]


class Block(nn.Linear):
    def forward(self, hidden, scale):
        gate, up = super().forward(hidden * scale).chunk(2, dim=-1)
        return gate.sin() * up


def offloading_stack(blocks, offloads=True):
    torch.manual_seed(0)
    model = nn.ModuleList(Block(WIDTH, 2 * WIDTH) for _ in range(blocks))
    apply_offload(model, tuple(map(str, range(blocks))) if offloads else ())
    return model


def loss_of(model, rows):
    hidden, scale = torch.linspace(-1, 1, rows * WIDTH).view(rows, WIDTH), torch.ones(rows, 1)
    for block in model:
        hidden = block(hidden, scale)
    return hidden.sum()


@pytest.fixture
def pages():
    """Small ones, so that tensors straddle them."""
    with (
        patch.object(activation_offload, "OFFLOAD_PAGE_BYTES", 1000),
        patch.object(activation_offload, "new_page", wraps=activation_offload.new_page) as new_page,
    ):
        yield new_page


def test_only_activations_leave_and_their_pages_serve_again(pages):
    model, rows = offloading_stack(4), 100
    for _ in range(2):
        loss_of(model, rows).backward()
    # The layer's input, its output once for both halves, and the sine. The last block's stay.
    assert pages.call_count == 3 * -(-4 * rows * WIDTH * 4 // 1000)


def test_the_device_holds_two_blocks_however_many_there_are(pages):
    def peak(blocks, offloads):
        model = offloading_stack(blocks, offloads).requires_grad_(False)
        model[0].requires_grad_(True)
        loss_of(model, 500).backward()  # makes the pages, which are not the device's
        pages.side_effect = AssertionError
        with LiveBytes() as counted, patch.object(counted, "add", partial(unless_a_page, counted.add)):
            loss_of(model, 500).backward()
        pages.side_effect = None
        return counted.peak

    def unless_a_page(add, tensor):
        return tensor.untyped_storage().nbytes() != 1000 and add(tensor)

    assert peak(8, offloads=True) < 1.05 * peak(4, offloads=True) < peak(8, offloads=False) / 2


def test_passes_may_interleave_repeat_or_have_no_backward(pages):
    def gradients(model):
        first, second = loss_of(model, 30), loss_of(model, 50)
        loss_of(model, 7)
        with torch.no_grad():
            loss_of(model, 9)
        first.backward(retain_graph=True)
        (second + loss_of(model, 11)).backward()
        first.backward()
        return [each.grad for each in model.parameters()]

    found, expected = (gradients(offloading_stack(4, offloads)) for offloads in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_reduction_that_is_changed_in_place_is_recomputed_with_its_product():
    def block(hidden, first, second):
        summed = moved(first(hidden), partial(all_reduce, group=dist.group.WORLD.group_name), torch.clone)
        return second(summed.add_(hidden).tanh())

    torch.manual_seed(0)
    layers, hidden = (nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(5, 16, requires_grad=True)
    selective = partial(contexts, ((16, 16),), is_compiled=False)
    outputs = block(hidden, *layers), checkpoint(block, hidden, *layers, use_reentrant=False, context_fn=selective)
    expected, found = (torch.autograd.grad(each.square().sum(), hidden) for each in outputs)
    torch.testing.assert_close(found, expected)
