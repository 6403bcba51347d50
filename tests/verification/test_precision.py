"""`verify` in the job's own precision, against what the stock model achieves in it."""

from unittest import mock

import pytest
import torch

from shardplan import apply_plan
from shardplan.training.kernels import attention
from tests.jobs import LORA, plan_for, share_model, verified


def failures(found):
    return [each for each in found or () if not each.ok]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("precision", "model", "parallel", "sections"),
    [
        ("bf16", "qwen3_moe", {"shard": 2, "expert": 2}, {}),
        ("fp8", "llama", {"shard": 2}, {"train": {"activation_checkpointing": True}}),
        ("fp8", "llama", {"tensor": 2}, {"adapter": LORA}),
        pytest.param("fp8", "llama", {"tensor": 2}, {}, marks=pytest.mark.slow),
        pytest.param("fp8", "llama", {"shard": 2}, {"adapter": LORA | {"scheme": "qlora"}}, marks=pytest.mark.slow),
        pytest.param("fp8", "llama", {"shard": 2}, {"adapter": LORA | {"dora": True}}, marks=pytest.mark.slow),
    ],
)
def test_gradients_are_as_near_to_fp32_as_the_stock_models(precision, model, parallel, sections):
    changes = {"hidden_size": 256, "intermediate_size": 512} if model == "llama" else {}
    found = verified(model, parallel, changes=changes, precision=precision, **sections)
    if found is not None:
        assert {each.precision for each in found} == {precision}
        assert not failures(found)
        # fp8 rounds far more than bf16, so this also shows that it was used.
        least, most = {"bf16": (0.001, 0.05), "fp8": (0.05, 0.3)}[precision]
        assert least < max(each.error for each in found) < most


@pytest.mark.ranks(2)
def test_a_fault_in_a_kernel_that_fp32_never_uses_is_found():
    real = attention.strip_attention

    def scaled_wrongly(query, key, value, strips, scale):
        return real(query, key, value, strips, 1.25 * scale)

    with mock.patch.object(attention, "strip_attention", scaled_wrongly):
        exact, rounded = (verified("llama", {"shard": 2}, precision=each) for each in ("fp32", "bf16"))
    if rounded is not None:
        assert not failures(exact)
        assert any("q_proj" in each.name for each in failures(rounded))


@pytest.mark.ranks(2)
def test_in_fp8_a_tokens_result_does_not_depend_on_the_others_in_its_micro_batch(tmp_path):
    share_model(tmp_path / "model", "llama")
    plan = plan_for(tmp_path, {"replicate": 2}, precision="fp8")
    layer = apply_plan(plan, tmp_path).module.model.layers[0].mlp.up_proj
    weight = torch.randn(48, 32, dtype=torch.bfloat16)
    rows = (torch.randn(6, 32) * torch.logspace(-6, 4, 6)[:, None]).bfloat16().requires_grad_()

    def results(inputs):
        output = torch.func.functional_call(layer, {"weight": weight}, (inputs,))
        return output, torch.autograd.grad(output, inputs, output)[0]

    for together, apart in zip(results(rows), zip(*map(results, rows.split(1)), strict=True), strict=True):
        torch.testing.assert_close(together, torch.cat(apart), rtol=0.01, atol=0)
    assert not torch.allclose(results(rows)[0], rows @ weight.T, rtol=0.01, atol=0)
