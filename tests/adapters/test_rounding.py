"""How a bf16 export rounds: merged weights stochastically, and trained ones as the model computed with them."""

import pytest
import torch
from safetensors.torch import load_file

from shardplan import export_model
from shardplan.runtime.saving.rounding import stochastic_bf16
from tests.adapters.models import lora
from tests.adapters.test_token_rows import ROWS, start, train, whole_weights
from tests.jobs import save_model
from tests.token_records import save_tokenizer_of_size

STEP = 2**-7  # between neighbours in [1, 2)


@pytest.mark.parametrize("scale", [1.0, -1.0, 2.0**-100, 2.0**-126])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.75])
def test_a_value_goes_up_as_often_as_it_is_close_to_the_next(scale, share):
    rounded = stochastic_bf16(torch.full((3, 70_000), (1 + share * STEP) * scale), "w").double() / scale
    assert set(rounded.unique().tolist()) == {1, 1 + STEP}
    assert (rounded > 1).double().mean().item() == pytest.approx(share, abs=4 * (share * (1 - share) / 210_000) ** 0.5)


def test_every_bf16_value_is_left_as_it_is_and_none_overflows():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    rounded = stochastic_bf16(values.float(), "w")
    assert rounded.isnan().equal(values.isnan())
    assert rounded.view(torch.int16)[~values.isnan()].equal(values.view(torch.int16)[~values.isnan()])
    odd_nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1] * 50, dtype=torch.int32).view(torch.float32)
    assert stochastic_bf16(odd_nans, "w").isnan().all()
    assert stochastic_bf16(torch.tensor([3.4e38, -3.4e38] * 50), "w").isfinite().all()


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 0), (1100, 1000), (2, 3, 5)])
def test_only_the_name_chooses_the_rounding(shape):
    weight = torch.randn(shape)
    original, state = weight.clone(), torch.get_rng_state()
    rounded = stochastic_bf16(weight, "w")
    assert state.equal(torch.get_rng_state()) and weight.equal(original)
    torch.testing.assert_close(rounded.float(), weight, rtol=STEP, atol=0)
    torch.rand(1)
    assert rounded.equal(stochastic_bf16(weight.mT.contiguous().mT if len(shape) > 1 else weight, "w"))
    assert weight.numel() < 2 or not rounded.equal(stochastic_bf16(weight, "other"))


def test_a_merge_keeps_an_update_that_is_too_small_for_bf16(tmp_path, one_process):
    save_model(tmp_path / "model", "llama")
    save_tokenizer_of_size(tmp_path / "model")
    adapter = [lora(targets=["mlp", "lm_head"], merge=True), {"scheme": "selective", "targets": ["norms", "up_proj"]}]
    sharded = train(start(tmp_path, {}, adapter, precision="bf16"))
    with torch.no_grad():
        for name, weight in sharded.trainable.items():
            if "lora_B" in name:
                weight.mul_(0.005)
    export_model(sharded, tmp_path / "out", tmp_path)
    live, exported = whole_weights(sharded), load_file(tmp_path / "out/model.safetensors")

    layers = [name.removesuffix(".base_layer.weight") for name in live if ".mlp." in name and "base_layer" in name]
    bases = torch.cat([live[f"{name}.base_layer.weight"].bfloat16().float().flatten() for name in layers])
    pairs = [(live[f"{name}.lora_B.default.weight"], live[f"{name}.lora_A.default.weight"]) for name in layers]
    updates = torch.cat([(2 * b @ a).flatten() for b, a in pairs])
    merged = torch.cat([exported[f"{name}.weight"].flatten() for name in layers])

    def share_kept(weights):
        return ((weights.float() - bases) @ updates / (updates @ updates)).item()

    assert share_kept((bases + updates).bfloat16()) < 0.5
    assert share_kept(merged) == pytest.approx(1, abs=0.15)
    assert ((merged == bases).float().mean() > 0.8).item()  # a trained base is not rounded at random as well
    assert exported["model.norm.weight"].equal(live["model.norm.weight"].bfloat16())
    assert exported["lm_head.weight"][ROWS].equal(live["token_rows.head"].bfloat16())
