"""Ways in which distributed fine-tunes have gone wrong without an error."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardplan import ShardplanError, apply_plan, export_model
from shardplan.data.examples import Example, StepBatch
from shardplan.runtime import apply
from shardplan.runtime.compat.torch import local
from shardplan.runtime.saving import export, weight_writer
from shardplan.runtime.saving.gathering import gather_on
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients
from tests.jobs import LORA, id_rows, plan_for, share_model, write_config

pytestmark = pytest.mark.ranks(2)

EXAMPLES = [Example(row["input_ids"], row["input_ids"]) for row in id_rows(6)]
IDS = torch.tensor([EXAMPLES[3].input_ids])
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 16}


def take_step(sharded):
    accumulate_gradients(sharded, objective_for(sharded), StepBatch.of(EXAMPLES))
    sharded.step()


@pytest.mark.parametrize("init", ["pretrained", "random"])
@pytest.mark.parametrize(("model", "changes"), [("llama", {"rope_parameters": YARN}), ("gemma2", {})])
def test_buffers_that_no_file_holds_are_computed_and_keep_their_precision(tmp_path, model, changes, init):
    plain = share_model(tmp_path / "model", model, **changes)
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2}, init=init, precision="bf16"), tmp_path)
    expected = {name: buffer for name, buffer in plain.named_buffers() if "inv_freq" in name}
    assert expected and not any(buffer.is_meta for buffer in sharded.module.buffers())
    torch.testing.assert_close({name: sharded.module.get_buffer(name) for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("parallel", [{"shard": 2}, {"replicate": 2}])
def test_a_forward_pass_before_training_leaves_nothing_stale(tmp_path, parallel):
    share_model(tmp_path / "model", "tied_llama")
    plan = plan_for(tmp_path, parallel, precision="bf16", train={"optimizer": {"lr": 0.01}})
    used, fresh = apply_plan(plan, tmp_path), apply_plan(plan, tmp_path)
    with torch.no_grad():
        before = used.module(IDS).logits
    for sharded in (used, fresh, used, fresh):
        take_step(sharded)
    with torch.no_grad():
        after = used.module(IDS).logits
        assert torch.equal(after, fresh.module(IDS).logits) and not torch.equal(after, before)


def test_packed_examples_do_not_see_each_other(tmp_path):
    share_model(tmp_path / "model", "llama")
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2}), tmp_path)
    forward = objective_for(sharded)

    def loss(examples):
        with sharded.evaluating(), forward(forward.collate(examples, sharded.ranks.device)) as losses:
            return losses.summed.item()

    assert sharded.plan.forward.batching == "packed"
    assert loss(EXAMPLES) == pytest.approx(sum(loss([each]) for each in EXAMPLES), rel=1e-6)


def test_gradients_are_sharded_after_each_micro_batch_unless_the_plan_defers_that(tmp_path):
    share_model(tmp_path / "model", "llama")
    plan = plan_for(tmp_path, {"shard": 2})
    units = tuple(unit.model_copy(update={"defer_reduction": False}) for unit in plan.layout.units)
    sharded = apply_plan(plan.model_copy(update={"layout": plan.layout.model_copy(update={"units": units})}), tmp_path)
    with sharded.micro_batch(last=False):
        sharded.module(IDS, labels=IDS).loss.backward()
    for name, parameter in sharded.trainable.items():
        assert isinstance(parameter.grad, DTensor) and local(parameter.grad).numel() * 2 == parameter.numel(), name


def test_a_base_weight_that_comes_unfrozen_stops_the_run(tmp_path):
    share_model(tmp_path / "model", "llama")
    plan, apply_styles = plan_for(tmp_path, {"tensor": 2}, adapter=LORA), apply.apply_tensor_styles
    assert all("lora_" in name for name in apply_plan(plan, tmp_path).trainable)

    def unfreezing(model, *arguments):
        apply_styles(model, *arguments)
        model.requires_grad_()

    with mock.patch.object(apply, "apply_tensor_styles", unfreezing), pytest.raises(ShardplanError, match="trainable"):
        apply_plan(plan, tmp_path)


def test_the_export_writes_each_layer_before_it_gathers_the_next(tmp_path):
    plain = share_model(tmp_path / "model", "llama", num_hidden_layers=6)
    sharded, save_file, held = apply_plan(plan_for(tmp_path, {"shard": 2}), tmp_path), weight_writer.save_file, [0]

    def gather(rank, tensor, *where):
        held[-1] += tensor.numel()
        return gather_on(rank, tensor, *where)

    def write(*arguments, **options):
        held.append(0)
        save_file(*arguments, **options)

    with (
        mock.patch.object(export, "gather_on", gather),
        mock.patch.multiple(weight_writer, save_file=write, EXPORT_FILE_BYTES=1),
    ):
        export_model(sharded, tmp_path / "out", tmp_path)
    assert sum(held) == plain.num_parameters()
    assert max(held) < plain.num_parameters() / 3 if dist.get_rank() == 0 else len(held) == 1


def test_layerdrop_cannot_send_ranks_through_different_blocks(tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 32, "word_embed_proj_dim": 32, "ffn_dim": 48, "num_attention_heads": 4}
    write_config(folder := tmp_path / str(dist.get_rank()), {"model_type": "opt", "layerdrop": 0.9, **sizes})
    plan = plan_for(folder, {"shard": 2}, source=".", init="random")
    assert "layerdrop-off" in [each.code for each in plan.diagnostics]
    sharded = apply_plan(plan, folder)
    sharded.begin_step(1)
    with sharded.micro_batch():
        sharded.module.train()(input_ids=torch.tensor([[5, 6, 7]])).logits.square().sum().backward()
    assert all(each.grad.full_tensor().any() for name, each in sharded.trainable.items() if "fc1" in name)
