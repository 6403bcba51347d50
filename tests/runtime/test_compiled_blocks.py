"""Blocks and the loss, compiled as a GPU plan compiles them, in fp32 so that the oracle is exact."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

import tests.varlen_on_cpu  # noqa: F401
from shardplan import apply_plan
from shardplan.data.examples import Example
from shardplan.runtime.compat.torch import local
from shardplan.training.objectives import objective_for
from shardplan.verification.case import prepare_case
from shardplan.verification.compare import compare_case
from tests.compiling import compiling_with
from tests.jobs import CONFIGS, LORA, plan_for, spec_for, write_config

SHARDED, TENSOR, EXPERT = {"shard": 2}, {"tensor": 2}, {"shard": 2, "expert": 2}
QLORA = LORA | {"scheme": "qlora"}
CHECKPOINTED = {"activation_checkpointing": True}
ROUTED = CHECKPOINTED | {"router_loss": {"coefficient": 0.1}}
# A rank's filler, one example that fills the row, single tokens, and sizes that equal each other or a width.
LENGTHS = [(), (9,), (5, 3), (1, 1), (2, 1, 1), (4, 4, 4, 4), (16, 16), (24, 24, 16)]
LOSS_GRAPHS = 2

# By name: the model, the mesh, the adapter, `train`, the blocks' graphs, and what may break them.
# A first block whose input needs no gradient has a graph of its own.
CASES = {
    "tensor": ("qwen3", TENSOR, None, CHECKPOINTED, 1, None),
    "full": ("tied_llama", {"replicate": 2}, None, {}, 1, None),
    "lora": ("llama", SHARDED, LORA, {}, 2, None),
    "shared_a": ("mistral", SHARDED, LORA | {"variant": "nemo"}, CHECKPOINTED, 2, None),
    "split_lora": ("gpt2", SHARDED, LORA, CHECKPOINTED, 2, None),
    "tensor_lora": ("llama", TENSOR, LORA, CHECKPOINTED, 2, None),
    "gathered_outputs": (CONFIGS["llama"] | {"model_type": "phi3"}, TENSOR, LORA, {}, 2, None),
    "qlora": ("llama", SHARDED, QLORA, {}, 2, None),
    "checkpointed_qlora": ("llama", SHARDED, QLORA, CHECKPOINTED, 2, None),
    "tensor_qlora": ("llama", TENSOR, QLORA, {}, 2, None),
    "experts_qlora": ("qwen3_moe", SHARDED, QLORA, {}, 2, None),
    "dispatched_qlora": ("granitemoe", EXPERT, QLORA | {"bits": 8}, CHECKPOINTED, 6, "disable"),
    "ia3": ("llama", SHARDED, {"scheme": "ia3"}, CHECKPOINTED, 2, None),
    "bottleneck": ("llama", SHARDED, {"scheme": "adapter"}, CHECKPOINTED, 2, None),
    "experts": ("granitemoe", SHARDED, None, {}, 1, None),
    "experts_lora": ("qwen3_moe", SHARDED, LORA, CHECKPOINTED, 2, None),
    "dispatched": ("granitemoe", EXPERT, None, CHECKPOINTED, 5, "disable"),
    "tensor_experts": ("granitemoe", TENSOR, None, CHECKPOINTED, 1, None),
    "tensor_bottleneck": ("llama", TENSOR, {"scheme": "adapter"}, CHECKPOINTED, 2, None),
    "router_loss": ("qwen3_moe", SHARDED, None, ROUTED, 7, "ContextVar"),
    "sinks": ("gpt_oss", SHARDED, None, CHECKPOINTED, 5, "disable"),
}
QUICK = ("tensor", "experts")


def as_on_a_gpu(plan):
    attention = "varlen" if plan.forward.attention == "sdpa" else plan.forward.attention
    loss = plan.forward.loss.model_copy(update={"fused": True})
    return plan.model_copy(update={"forward": plan.forward.model_copy(update={"attention": attention, "loss": loss})})


def forward_and_backward(sharded, objective, lengths):
    rows = [[(5 * place + length) % 60 + 4 for place in range(length)] for length in lengths]
    batch = objective.collate([Example(row, row) for row in rows], sharded.ranks.device)
    with objective(batch, sharded.plan.training.router_loss is not None) as losses:
        losses.summed.backward()


def with_each_backend(names, quick):
    return [
        pytest.param(backend, name, marks=() if backend == "aot_eager" and name in quick else pytest.mark.slow)
        for backend in ("aot_eager", "inductor")
        for name in names
    ]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("backend", "name"), with_each_backend(CASES, QUICK))
def test_compiled_blocks_match_one_process_and_serve_any_lengths(tmp_path, backend, name):
    model, parallel, adapter, train, graphs, break_reason = CASES[name]
    sections = {"train": train | {"compile": True}} | ({"adapter": adapter} if adapter else {})
    folder = tmp_path / str(torch.distributed.get_rank())
    write_config(folder / "model", model, num_hidden_layers=4)
    spec, plan = spec_for(parallel, **sections), plan_for(folder, parallel, **sections)
    case = as_on_a_gpu(prepare_case(spec, plan, folder, spec.degrees, spec.cluster, folder / "case", "fp32"))
    with compiling_with(backend):
        differences = compare_case(case, folder / "case")
        compiled = counters["stats"]["unique_graphs"]
        sharded = apply_plan(case, folder / "case")
        objective = objective_for(sharded)
        counts = set()  # a second model may be compiled anew, for a mesh of its own
        for lengths in LENGTHS:
            forward_and_backward(sharded, objective, lengths)
            counts.add(counters["stats"]["unique_graphs"])

    if differences is not None:
        assert "gradient" in {each.quantity for each in differences}
        assert all(each.error <= 1e-4 for each in differences), [each for each in differences if not each.ok]
    assert (compiled, len(counts)) == (graphs + LOSS_GRAPHS, 1), (compiled, counts)
    breaks = [each for each in counters["graph_break"] if not break_reason or break_reason not in each]
    assert not breaks, breaks


def gradients_and_matmuls(folder, adapter, train):
    sharded = apply_plan(as_on_a_gpu(plan_for(folder, SHARDED, init="random", adapter=adapter, train=train)), folder)
    objective = objective_for(sharded)
    forward_and_backward(sharded, objective, (7, 12))  # the profiler would count the matmuls of tracing
    for parameter in sharded.trainable.values():
        parameter.grad = None
    torch.manual_seed(0)
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        forward_and_backward(sharded, objective, (7, 12))
    matmuls = sum(event.name in ("aten::mm", "aten::addmm", "aten::addmm_") for event in profiled.events())
    return {name: local(each.grad) for name, each in sharded.trainable.items()}, matmuls


DROPOUT = {
    "dense": ("llama", {"targets": ["o_proj", "up_proj"]}),
    "shared_mask": ("llama", {"variant": "nemo"}),
    "on_output": ("llama", {"dropout_position": "post"}),
    "experts": ("qwen3_moe", {}),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("backend", "name"), with_each_backend(DROPOUT, quick=("dense",)))
def test_a_recomputation_draws_the_same_dropout_masks(tmp_path, backend, name):
    model, changes = DROPOUT[name]
    folder = tmp_path / str(torch.distributed.get_rank())
    write_config(folder / "model", model, num_hidden_layers=1)
    adapter = LORA | {"dropout": 0.5, "init_b": "normal"} | changes
    with compiling_with(backend):
        found, matmuls = gradients_and_matmuls(folder, adapter, CHECKPOINTED | {"compile": True})
        assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1 + LOSS_GRAPHS, {})
        # Inductor draws other masks than torch's own dropout.
        expected, kept_matmuls = gradients_and_matmuls(folder, adapter, {"compile": backend == "inductor"})
        _, eager_matmuls = gradients_and_matmuls(folder, adapter, CHECKPOINTED | {"compile": False})
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    assert all(each.any() for each in expected.values())
    if name != "experts":
        assert kept_matmuls < matmuls <= eager_matmuls
