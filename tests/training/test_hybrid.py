"""Hybrid models: packed through their reference code or fla, against stock transformers on one example at a time."""

import sys
from contextlib import redirect_stderr
from copy import deepcopy
from io import StringIO
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, linear
from transformers import AutoConfig, AutoModelForCausalLM

from shardplan import ShardplanError
from shardplan.checking.preflight.machine import package_findings
from shardplan.data.examples import Example
from shardplan.models.locks import load_lock
from shardplan.runtime.compat.hybrid_layers import kernel_slots, unfuse_mixers
from shardplan.runtime.compat.torch import compile_with_fallback
from shardplan.schemas.plan import Plan, PlannedCluster
from shardplan.schemas.plan.device_checks import DeviceChecks
from shardplan.schemas.plan.forward import Forward, ModelLoss
from shardplan.schemas.spec import Model
from shardplan.training.device_checks import check_kernels, with_fallback
from shardplan.training.objectives.sft import SftObjective
from shardplan.verification.peak_memory import traced_peaks
from tests import mock_fla
from tests.jobs import CONFIGS, LORA, assert_matches_one_process, plan_for, write_config

CPU = torch.device("cpu")
_DENSE = {**CONFIGS["qwen3"], "tie_word_embeddings": False}
_DELTA = {
    **_DENSE,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_MAMBA = {**_DENSE, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_SCAN = {"n_groups": 2, "chunk_size": 8}
HYBRIDS = {
    "qwen3_5": {**_DELTA, "model_type": "qwen3_5_text", "head_dim": 32},
    "qwen3_next": {**_DELTA, "model_type": "qwen3_next", "mlp_only_layers": [0, 1]},
    "nemotron_h": {
        **_DENSE,
        **_SCAN,
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*",
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
    },
    "mamba2": {**CONFIGS["mamba"], **_SCAN, "model_type": "mamba2", "num_heads": 4, "head_dim": 16},
    "bamba": {**_MAMBA, "model_type": "bamba", "attn_layer_indices": [1]},
    "granite": {**_MAMBA, "model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]},
    "lfm2": {**_DENSE, "model_type": "lfm2", "full_attn_idxs": [1]},
}
SCANS = {"qwen3_5": "chunk_gated_delta_rule", "qwen3_next": "chunk_gated_delta_rule", "lfm2": None}


def built(config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.train()


def rows_of(*lengths):
    return [[(7 * place + length) % 200 + 4 for place in range(length)] for length in lengths]


def take_gradients(model):
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return found


def stock_gradients(model, rows):
    for row in map(torch.tensor, rows):
        logits = model(input_ids=row[None], use_cache=False).logits[0]
        cross_entropy(logits[:-1], row[1:], reduction="sum").backward()
    return take_gradients(model)


def objective_of(model, hybrid, batching="packed"):
    return SftObjective(model, Forward(batching=batching, attention="sdpa", hybrid=hybrid, loss=ModelLoss()))


def our_gradients(model, objective, rows):
    with objective(objective.collate([Example(row, row) for row in rows], CPU)) as losses:
        losses.summed.backward()
    return take_gradients(model)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


@pytest.mark.parametrize("name", HYBRIDS)
def test_every_gradient_is_that_of_separate_examples(name, monkeypatch):
    called = mock_fla.install(monkeypatch)
    model, rows = built(HYBRIDS[name]), rows_of(19, 1, 2, 11)
    stock = [slot.function for slot in kernel_slots(model)]
    expected = stock_gradients(model, rows)
    assert_same(our_gradients(model, objective_of(model, "reference"), rows), expected)
    assert not called
    for batching in ("packed", "padded"):
        assert_same(our_gradients(model, objective_of(model, "fla", batching), rows), expected)
    assert called == {"causal_conv1d", SCANS.get(name, "chunk_simple_gla")} - {None}
    assert [slot.function for slot in kernel_slots(model)] == stock


@pytest.mark.parametrize(
    ("config", "fused"),
    [(HYBRIDS["nemotron_h"], "mamba2_split_conv1d_scan_combined"), (CONFIGS["mamba"], "mamba_inner_fn")],
    ids=["mamba2", "mamba"],
)
def test_an_installed_fused_mixer_does_not_bypass_its_layers(config, fused, monkeypatch):
    model, rows = built(config), rows_of(9)
    layer = next(module for name, module in model.named_modules() if name.endswith("out_proj"))
    layer.update = torch.nn.Parameter(torch.randn_like(layer.weight) / 10)
    layer.register_forward_hook(lambda layer, inputs, output: output + linear(inputs[0], layer.update))
    expected = stock_gradients(model, rows)

    monkeypatch.setattr(sys.modules[type(model).__module__], fused, lambda *_, **__: torch.zeros(1, 9, 32))
    assert stock_gradients(model, rows).keys() < expected.keys()
    unfuse_mixers(model)
    objective = SftObjective(model, Forward(batching="padded", attention="eager", loss=ModelLoss()))
    model.eval().train()
    assert layer.training
    assert_same(our_gradients(model, objective, rows), expected)
    assert not any(module.training for module in deepcopy(model).eval().modules()) and layer.training


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_compiled_block_is_not_compiled_again_as_lengths_change(name, monkeypatch):
    graphs, compile = [], torch.compile

    def keep(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda *inputs, **options: compile(*inputs, **options, backend=keep))
    model = built(HYBRIDS[name])
    batches = [rows_of(19, 5), rows_of(3, 9, 14, 1), rows_of(41)]
    expected = [stock_gradients(model, rows) for rows in batches]
    block = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))[0]
    block.forward = compile_with_fallback(block.forward)
    objective, counts = objective_of(model, "reference"), []
    for rows, gradients in zip(batches, expected, strict=True):
        assert_same(our_gradients(model, objective, rows), gradients)
        counts.append(len(graphs))
    assert counts == [counts[0]] * 3 and counts[0] > 0
    assert not any("conv1d" in str(node.target) for each in graphs for node in each.graph.nodes if node.op[0] == "c")


def parity_cases():
    for name in HYBRIDS:
        # peft cannot load a LoRA on a Mamba mixer's out_proj, so the compiler refuses one.
        targets = ["out_proj"] if name in SCANS else ["in_proj"]
        lora = {"adapter": {**LORA, "targets": targets}, "train": {"activation_checkpointing": True}}
        yield pytest.param(name, {}, id=f"{name}-full", marks=pytest.mark.slow)
        yield pytest.param(name, lora, id=f"{name}-lora", marks=() if name == "nemotron_h" else pytest.mark.slow)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hybrid", ["reference", "fla"])
@pytest.mark.parametrize(("name", "sections"), list(parity_cases()))
def test_a_sharded_job_matches_one_process(name, sections, hybrid):
    def edit(plan):
        assert (plan.forward.batching, plan.forward.hybrid) == ("packed", "reference")
        forward = Forward(**plan.forward.fields_except("hybrid"), hybrid=hybrid)
        return Plan(**plan.fields_except("forward"), forward=forward)

    with pytest.MonkeyPatch.context() as monkeypatch:
        called = mock_fla.install(monkeypatch)
        assert_matches_one_process(HYBRIDS[name], {"shard": 2}, edit=edit, **sections)
    assert bool(called) == (hybrid == "fla")


def gpu_plan(name, folder, precision="bf16"):
    write_config(folder / "model", HYBRIDS[name])
    job = {"data": {"path": "unused", "max_length": 2048}, "train": {"batch_size": 4, "compile": False}}
    return plan_for(folder, init="random", cluster={"device": "a100-40gb"}, precision=precision, **job)


def fla_fallback(plan):
    return next(each for each in plan.device_checks.fallbacks if each.kernel == "fla")


def with_memory(plan, size):
    cluster = PlannedCluster(**plan.cluster.fields_except("memory_bytes"), memory_bytes=size)
    return Plan(**plan.fields_except("cluster"), cluster=cluster)


def checked(plan, folder):
    """A collective: the kernels that a run takes, and what it says. Only fla is tested, since the others need a GPU."""
    checks = DeviceChecks(fallbacks=(fla_fallback(plan),), hybrid_shapes=plan.device_checks.hybrid_shapes)
    plan = Plan(**plan.fields_except("device_checks"), device_checks=checks)
    with redirect_stderr(StringIO()) as said:
        forward = check_kernels(plan, folder, SimpleNamespace(device=CPU)).forward
    assert forward.batching == "packed"
    return forward.hybrid, said.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_the_estimate_is_that_of_the_kernels_that_run(name, tmp_path):
    plan = gpu_plan(name, tmp_path)
    peak = traced_peaks(plan, tmp_path)[0]
    assert plan.memory.peak_bytes == pytest.approx(peak, rel=0.05)
    slower_peak = traced_peaks(with_fallback(plan, "reference_code"), tmp_path)[0]
    assert slower_peak > 1.2 * peak
    assert plan.memory.peak_bytes + fla_fallback(plan).extra_bytes >= 0.95 * slower_peak


def test_a_gpu_plan_takes_fla_in_bf16_and_tests_it_at_the_models_shapes(tmp_path):
    plan = gpu_plan("nemotron_h", tmp_path)
    assert (plan.forward.batching, plan.forward.hybrid) == ("packed", "fla")
    convolution, scan = plan.device_checks.hybrid_shapes
    assert (convolution.channels, convolution.width, convolution.bias, convolution.silu) == (96, 4, True, True)
    assert (scan.kernel, scan.heads, scan.key_dim, scan.value_dim) == ("mamba2_scan", 4, 8, 16)
    assert gpu_plan("nemotron_h", tmp_path, "fp32").forward.hybrid == "reference"


def test_check_warns_of_the_missing_package_and_says_what_that_costs(monkeypatch, tmp_path):
    roomy = gpu_plan("nemotron_h", tmp_path)
    mock_fla.uninstall(monkeypatch)
    full = with_memory(roomy, roomy.memory.needed_bytes)
    for plan, cost in ((roomy, "is slower, and needs"), (full, "a run would stop")):
        (found,) = package_findings(plan)
        assert found.error is None and found.warning.code == "extra-not-found"
        assert cost in found.warning.message and "shardplan[hybrid]" in found.warning.hint
    mock_fla.install(monkeypatch)
    assert not list(package_findings(roomy))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["nemotron_h", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_a_kernel_that_ignores_the_bounds_on_one_rank_is_replaced_on_all(name, tmp_path):
    plan, is_first = gpu_plan(name, tmp_path / str(dist.get_rank())), dist.get_rank() == 0
    for planted in (None, "causal_conv1d", SCANS.get(name, "chunk_simple_gla")):
        with pytest.MonkeyPatch.context() as monkeypatch:
            mock_fla.install(monkeypatch, ignores_bounds=None if is_first else planted)
            hybrid, said = checked(plan, tmp_path)
        assert hybrid == ("reference" if planted else "fla")
        assert ("fla failed its test: on rank 1" in said) == bool(planted and is_first)
        assert ("is off by" in said) == bool(planted and is_first)


@pytest.mark.ranks(2)
def test_without_the_package_a_run_falls_back_if_that_fits(tmp_path):
    plan = gpu_plan("nemotron_h", tmp_path / str(dist.get_rank()))
    with pytest.MonkeyPatch.context() as monkeypatch:
        mock_fla.uninstall(monkeypatch)
        hybrid, said = checked(plan, tmp_path)
        assert (hybrid, "is not installed" in said) == ("reference", dist.get_rank() == 0)
        with pytest.raises(ShardplanError, match="is not installed; reference_code would need"):
            checked(with_memory(plan, plan.memory.needed_bytes), tmp_path)


def test_a_bound_that_stands_for_infinity_does_not_stop_the_model(tmp_path):
    write_config(tmp_path / "model", HYBRIDS["nemotron_h"], time_step_limit=[0.0, 1e308])
    graph = load_lock(Model(source="model"), tmp_path, traces=False).graph
    assert graph.probe.batching == "packed"
