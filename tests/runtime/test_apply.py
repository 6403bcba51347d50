import json
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.distributed.fsdp import is_fsdp_managed_module

from shardplan import ShardplanError, apply_plan, export_model
from shardplan.data.examples import Example, StepBatch
from shardplan.runtime.compat.torch import local, whole
from shardplan.runtime.saving import gathering, weight_writer
from shardplan.runtime.weights import random_init as draws
from shardplan.runtime.weights.files import WeightFiles
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients
from tests.jobs import LORA, id_rows, plan_for, share_model, untraced, write_config

IDS = torch.tensor([[5, 9, 77, 130, 4, 18, 60, 61, 62, 150, 8, 33]])
BATCH = StepBatch.of([Example(row["input_ids"], row["input_ids"]) for row in id_rows(6)])


def gradients(sharded, batch=BATCH):
    return accumulate_gradients(sharded, objective_for(sharded), batch)


def wholes(sharded):
    return {name: whole(each, sharded.ranks.device).clone() for name, each in sharded.parameters.items()}


def on_first_rank(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def edit_weights(folder, change):
    def edit():
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")

    on_first_rank(edit)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        ("tied_llama", {"shard": 2, "tensor": 2}, {}),
        ("qwen3_moe", {"shard": 4, "expert": 4}, {}),
        ("qwen3_moe", {"shard": 4}, {"sharding": {"dims": {"model.layers.*.mlp.experts.gate_up_proj": 1}}}),
    ],
)
def test_each_rank_loads_its_own_part(tmp_path, model, parallel, sections):
    plain = share_model(tmp_path / "model", model)
    sizes, real_read = [], WeightFiles.read

    def counted(*arguments):
        sizes.append((part := real_read(*arguments)).numel())
        return part

    with mock.patch.object(WeightFiles, "read", counted):
        sharded = apply_plan(plan_for(tmp_path, parallel, **sections), tmp_path)
    assert sections or sum(sizes) < 0.26 * plain.num_parameters()
    for name, value in wholes(sharded).items():
        assert torch.equal(value, plain.get_parameter(name)), name
    for planned in sharded.plan.layout.parameters:
        with mock.patch.object(gathering, "GATHER_PIECE_BYTES", 3000):
            gathered = gathering.gather_on(3, sharded.parameters[planned.name], planned, sharded.ranks)
        assert (gathered is not None) == (dist.get_rank() == 3)
        assert gathered is None or torch.equal(gathered, plain.get_parameter(planned.name)), planned.name
    for name, buffer in plain.named_buffers():
        assert torch.equal(sharded.module.get_buffer(name), buffer), name
    assert (sharded.module.lm_head.weight is sharded.module.model.embed_tokens.weight) == (model == "tied_llama")


@pytest.mark.ranks(4)
@pytest.mark.parametrize("model", ["qwen3_moe", "mamba"])
def test_random_weights_do_not_depend_on_the_layout(tmp_path, model):
    folder = write_config(tmp_path / str(dist.get_rank()) / "model", model).parent
    settings = {"init": "random", "adapter": LORA}

    def drawn(parallel, seed=0):
        with untraced(), mock.patch.object(draws, "_BLOCK_ELEMENTS", 100):
            return wholes(apply_plan(plan_for(folder, parallel, **settings, train={"seed": seed}), folder))

    expected = drawn({"replicate": 4})
    for parallel in ({"shard": 4}, *([{"shard": 2, "tensor": 2, "expert": 4}] if model == "qwen3_moe" else [])):
        torch.testing.assert_close(drawn(parallel), expected, rtol=0, atol=0)
    embedding = next(name for name in expected if "embed" in name)
    assert not torch.equal(drawn({"shard": 4}, seed=1)[embedding], expected[embedding])
    assert all(value.eq(1).all() for name, value in expected.items() if name.endswith("norm.weight"))
    if model == "mamba":
        torch.testing.assert_close(expected["backbone.layers.0.mixer.A_log"][0], torch.arange(1.0, 5.0).log())
    else:
        assert expected[embedding].std().item() == pytest.approx(0.02, rel=0.05)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel", "adapter"),
    [
        ("tied_llama", {"shard": 2}, None),
        ("gpt2", {"shard": 2}, LORA),
        ("llama", {"tensor": 2}, LORA),
        ("qwen3_moe", {"shard": 2, "expert": 2}, None),
        ("granitemoe", {"tensor": 2, "expert": 2}, None),
    ],
)
def test_stock_libraries_load_the_export(tmp_path, model, parallel, adapter):
    plain = share_model(tmp_path / "model", model)
    sharded = apply_plan(plan_for(tmp_path, parallel, adapter=adapter, train={"optimizer": {"lr": 0.02}}), tmp_path)
    gradients(sharded)
    sharded.step()
    with (
        mock.patch.object(weight_writer, "EXPORT_FILE_BYTES", 60_000),
        mock.patch.object(gathering, "GATHER_PIECE_BYTES", 3000),
    ):
        export_model(sharded, tmp_path / "out", tmp_path)
    with torch.no_grad():
        before, trained = plain(IDS).logits, sharded.module.eval()(IDS).logits
        loaded = (
            PeftModel.from_pretrained(plain, tmp_path / "out")
            if adapter
            else type(plain).from_pretrained(tmp_path / "out")
        )
        torch.testing.assert_close(loaded(IDS).logits, trained, rtol=1e-4, atol=1e-5)
    assert (trained - before).abs().max() > 0.01
    if not adapter:
        exported = {key for file in (tmp_path / "out").glob("*.safetensors") for key in load_file(file)}
        assert exported == set(load_file(tmp_path / "model" / "model.safetensors"))


@pytest.mark.ranks(2)
def test_generate_stays_in_step_when_ranks_stop_at_different_lengths(tmp_path):
    plain = share_model(tmp_path / "model", "tied_llama")
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2}, train={"activation_checkpointing": True}), tmp_path)
    gradients(sharded)
    assert is_fsdp_managed_module(sharded.module)
    settings = {"max_new_tokens": 2 + 4 * dist.get_rank(), "do_sample": False}
    assert torch.equal(sharded.module.eval().generate(IDS, **settings), plain.generate(IDS, **settings))


@pytest.mark.ranks(2)
def test_replicated_lora_sends_only_the_adapter_and_only_once(tmp_path):
    share_model(tmp_path / "model", "llama")
    sharded = apply_plan(plan_for(tmp_path, {"replicate": 2}, adapter=LORA, train={"micro_batch_tokens": 16}), tmp_path)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        gradients(sharded)
    losses = 2
    assert (
        sum(call.args[0].numel() for call in all_reduce.call_args_list)
        == sharded.plan.summary.trainable_parameters + losses
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        ("gpt2", {"shard": 2}, {"sharding": {"ignore": ["transformer.ln_f"]}}),
        ("llama", {"replicate": 2}, {"adapter": LORA}),
        ("tied_llama", {"tensor": 2}, {}),
        ("granitemoe", {"shard": 2, "expert": 2}, {}),
    ],
)
def test_bf16_keeps_trained_weights_and_their_state_in_fp32(tmp_path, model, parallel, sections):
    share_model(tmp_path / "model", model)
    full, mixed = (
        apply_plan(plan_for(tmp_path, parallel, precision=each, **sections), tmp_path) for each in ("fp32", "bf16")
    )
    for sharded in (full, mixed):
        sharded.module.eval()
    assert gradients(mixed).sum().item() == pytest.approx(gradients(full).sum().item(), rel=0.01)
    assert {each.grad.dtype for each in mixed.trainable.values()} == {torch.float32}
    norms = mixed.step(), full.step()
    assert norms[0] == pytest.approx(norms[1], rel=0.05)
    assert norms[0] != norms[1]
    assert {value.dtype for _, value in mixed.optimizer.named_state()} == {torch.float32}
    assert all((each.dtype == torch.float32) == each.requires_grad for each in mixed.parameters.values())


@pytest.mark.ranks(3)
def test_adamw_on_padded_shards_matches_torch(tmp_path):
    plain = share_model(tmp_path / "model", "tied_llama")
    settings = {"optimizer": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.5}, "clip": {"max_norm": 0}}
    sharded = apply_plan(plan_for(tmp_path, {"shard": 3}, train=settings), tmp_path)
    groups = [{"params": [each], "weight_decay": 0.5 * (each.ndim > 1)} for each in plain.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=0.01, eps=1e-3)
    for _ in range(3):
        gradients(sharded, StepBatch.of([Example(IDS[0].tolist(), IDS[0].tolist())]))
        sharded.step()
        plain(IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(wholes(sharded), dict(plain.named_parameters()), rtol=1e-4, atol=1e-5)


@pytest.mark.ranks(2)
def test_a_non_finite_step_never_reaches_the_weights(tmp_path):
    share_model(tmp_path / "model", "llama")
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2}), tmp_path)
    before = wholes(sharded)
    gradients(sharded)
    if dist.get_rank() == 1:
        local(sharded.parameters["lm_head.weight"].grad)[0, 0] = math.nan
    assert not math.isfinite(sharded.step())
    torch.testing.assert_close(wholes(sharded), before, rtol=0, atol=0)
    assert all(not local(value).any() for _, value in sharded.optimizer.named_state())


@pytest.mark.ranks(2)
def test_experts_with_no_tokens_do_not_hang(tmp_path):
    share_model(tmp_path / "model", "qwen3_moe")
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2, "expert": 2}), tmp_path)
    experts = sharded.module.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, given: (given[0], torch.arange(2).expand_as(given[1]), given[2]))
    gradients(sharded)
    gradient = whole(sharded.parameters["model.layers.0.mlp.experts.down_proj"].grad, sharded.ranks.device)
    assert gradient.flatten(1).any(dim=1).tolist() == [True] * 2 + [False] * 6


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({"intermediate_size": 40}, "has the shape"),
        ({"tie_word_embeddings": True}, "a tie that the plan lacks"),
        ({"mlp_bias": True}, "is not in the plan"),
    ],
)
def test_a_live_model_that_differs_stops_the_run(tmp_path, changes, difference):
    folder = write_config(tmp_path / str(dist.get_rank()) / "model", "llama").parent
    plan = plan_for(folder, {"shard": 2}, init="random")
    drifted = plan.model.model_copy(update={"config": json.dumps(json.loads(plan.model.config) | changes)})
    with pytest.raises(ShardplanError, match=difference):
        apply_plan(plan.model_copy(update={"model": drifted}), folder)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("missing", "lack 1 of the model's tensors, first model.norm.weight"),
        ("shape", r"has the shape \(16,\)"),
        ("bytes", "stored as F8_E4M3"),
        ("untied", "hold different values"),
    ],
)
def test_wrong_weight_files_are_refused(tmp_path, change, message):
    share_model(tmp_path / "model", "tied_llama")
    changes = {
        "missing": lambda tensors: tensors.pop("model.norm.weight"),
        "shape": lambda tensors: tensors.update({"model.norm.weight": torch.ones(16)}),
        "bytes": lambda tensors: tensors.update({"model.norm.weight": torch.ones(32).to(torch.float8_e4m3fn)}),
        "untied": lambda tensors: tensors.update({"lm_head.weight": torch.ones(256, 32)}),
    }
    edit_weights(tmp_path / "model", changes[change])
    with pytest.raises(ShardplanError, match=message):
        apply_plan(plan_for(tmp_path, {"shard": 2}), tmp_path)


def quantize_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    on_first_rank(lambda: write_config(folder, config, quantization_config=settings))


@pytest.mark.ranks(2)
def test_fp8_blocks_are_dequantised_and_exported_at_full_width(tmp_path):
    share_model(tmp_path / "model", "qwen3_moe")
    share_model(tmp_path / "rounded", "qwen3_moe")

    def quantised(tensors, keep_scales):
        torch.manual_seed(0)
        for name in sorted(name for name in tensors if "_proj" in name):
            rows, columns = tensors[name].shape
            scales = torch.rand(-(-rows // 12), -(-columns // 20)) + 0.5
            factors = scales[torch.arange(rows) // 12][:, torch.arange(columns) // 20]
            small = (tensors[name] / factors).to(torch.float8_e4m3fn)
            tensors.update(
                {name: small, f"{name}_scale_inv": scales} if keep_scales else {name: small.float() * factors}
            )

    edit_weights(tmp_path / "model", lambda tensors: quantised(tensors, keep_scales=True))
    edit_weights(tmp_path / "rounded", lambda tensors: quantised(tensors, keep_scales=False))
    quantize_config(tmp_path / "model", quant_method="fp8", weight_block_size=[12, 20])
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2, "expert": 2}), tmp_path)
    export_model(sharded, tmp_path / "out", tmp_path)
    expected, exported = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("rounded", "out"))
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_mxfp4_experts_are_dequantised_as_transformers_does(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = share_model(tmp_path / "model", "gpt_oss")
    torch.manual_seed(0)
    packed = {}
    for name, parameter in plain.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = parameter.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            packed[name] = blocks, torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)

    def pack(tensors):
        for name, (blocks, scales) in packed.items():
            del tensors[name]
            tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})

    edit_weights(tmp_path / "model", pack)
    quantize_config(tmp_path / "model", quant_method="mxfp4")
    loaded = wholes(apply_plan(plan_for(tmp_path, {"shard": 2}), tmp_path))
    assert len(packed) == 4
    for name, stored in packed.items():
        assert torch.equal(loaded[name], convert_moe_packed_tensors(*stored, dtype=torch.float32))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("parallel", [{"replicate": 2}, {"shard": 2}])
def test_bf16_accumulates_when_some_weights_get_no_gradient(tmp_path, parallel):
    share_model(tmp_path / "model", "gpt2", add_cross_attention=True)
    settings = {"train": {"micro_batch_tokens": 16}, "sharding": {"defer_reduction": True}}
    norms = []
    for precision in ("fp32", "bf16"):
        sharded = apply_plan(plan_for(tmp_path, parallel, precision=precision, **settings), tmp_path)
        sharded.module.eval()
        gradients(sharded)
        norms.append(sharded.step())
    assert norms[1] == pytest.approx(norms[0], rel=0.05)


@pytest.mark.ranks(2)
def test_dynamic_positions_do_not_remember_an_earlier_example(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    share_model(tmp_path / "model", "llama", max_position_embeddings=16, rope_parameters=rope)
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2}, data={"path": "a", "max_length": 90}), tmp_path)
    long, short = (StepBatch.of([Example(range(4, 4 + size), range(4, 4 + size))]) for size in (90, 30))
    first, _, again = (gradients(sharded, batch).sum().item() for batch in (short, long, short))
    assert first == again


@pytest.mark.ranks(2)
def test_a_missing_buffer_is_refused(tmp_path):
    share_model(tmp_path / "model", "qwen3_moe", model_type="glm4_moe", n_routed_experts=8, first_k_dense_replace=0)
    edit_weights(tmp_path / "model", lambda tensors: tensors.pop("model.layers.1.mlp.gate.e_score_correction_bias"))
    with pytest.raises(ShardplanError, match="e_score_correction_bias"):
        apply_plan(plan_for(tmp_path, {"shard": 2}), tmp_path)
