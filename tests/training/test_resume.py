"""Runs on several ranks: resuming on any layout, failed writes, and ranks with uneven work."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from shardplan import ShardplanError, apply_plan, export_model, load_checkpoint, save_checkpoint
from shardplan.data import token_cache as dataset
from shardplan.runtime.parallel.control import on_first_rank
from shardplan.training import loop, output, step_loop
from shardplan.training.loop import train
from tests.damage import zero_the_middle
from tests.jobs import LORA, id_rows, write_rows
from tests.runs import assert_same_run, column, run_plan, write_project

# With Adam's usual eps, the rounding in a gradient that is zero becomes a whole step.
ADAM = {"lr": 0.01, "eps": 1e-4}
LAUNCHER_VARIABLES = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "GROUP_", "ROLE_", "TORCHELASTIC_")


def shared_project(folder, model="llama"):
    return on_first_rank(lambda: write_project(folder, model))


def run(folder, parallel, **settings):
    plan = run_plan(folder, parallel, optimizer=ADAM, **settings)
    train(plan, folder)
    return folder / plan.output


def stored_shapes(checkpoint):
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    return {name: tuple(each.size) for name, each in stored.items()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "before", "after", "adapter"),
    [
        ("gpt2", {"shard": 2}, {"shard": 2}, None),
        ("qwen3_moe", {"shard": 2, "expert": 2}, {"shard": 2, "expert": 2}, LORA),
        ("qwen3_moe", {"shard": 2, "expert": 2}, {"replicate": 2}, None),
        ("tied_llama", {"tensor": 2}, {"shard": 2}, None),
        ("llama", {"replicate": 2}, {"tensor": 2}, LORA),
        ("gpt2", {"pipeline": 2}, {"pipeline": 2}, None),
        ("tied_llama", {"pipeline": 2}, {"context": 2}, None),
        ("llama", {"context": 2}, {"pipeline": 2}, LORA),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, model, before, after, adapter):
    """On the same layout bit for bit, dropout included. Also from two data ranks to one, and from one to two."""
    shared_project(tmp_path, model)
    run(tmp_path, before, adapter=adapter, steps=2)
    resumed, whole = run(tmp_path, after, adapter=adapter), run(tmp_path, before, adapter=adapter, output="whole")
    assert_same_run(resumed, whole, exactly=before == after)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("adapter", [None, LORA | {"merge": True}])
def test_evaluation_and_the_export_of_a_pipeline_equal_those_of_fsdp(tmp_path, adapter):
    on_first_rank(lambda: write_project(tmp_path, "tied_llama"))
    settings = {"adapter": adapter, "steps": 2, "data": {"eval": {"fraction": 0.4}}}
    pipelined = run(tmp_path, {"pipeline": 2, "context": 2}, **settings)
    sharded = run(tmp_path, {"shard": 4}, output="sharded", **settings)
    assert_same_run(pipelined, sharded, exactly=False)
    assert column(pipelined, "eval_loss")[-1] == pytest.approx(column(sharded, "eval_loss")[-1], rel=1e-5)


ALONE = """
import pathlib, sys
from shardplan.training.loop import train
from tests.training.test_resume import ADAM, MIXED, run_plan
folder = pathlib.Path(sys.argv[1])
train(run_plan(folder, output="alone", optimizer=ADAM, epochs=2, **MIXED), folder)
"""
SOURCES = [{"path": "train.jsonl", "split": "train[:75%]", "weight": 1}, {"path": "short.jsonl", "weight": 2}]
MIXED = {"data": {"path": None, "sources": SOURCES, "max_length": 20}, "batch_tokens": 45}


@pytest.mark.ranks(2)
def test_a_mixture_in_steps_of_tokens_equals_one_process_and_resumes(tmp_path):
    def train_alone():
        write_rows(write_project(tmp_path) / "short.jsonl", [{"input_ids": [row, 5, row]} for row in range(6, 12)])
        environment = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
        subprocess.run([sys.executable, "-c", ALONE, tmp_path], env=environment, check=True, timeout=170)

    on_first_rank(train_alone)
    whole = run(tmp_path, {"shard": 2}, output="whole", epochs=2, **MIXED)
    run(tmp_path, {"shard": 2}, steps=2, **MIXED)
    assert_same_run(run(tmp_path, {"shard": 2}, epochs=2, **MIXED), whole)
    assert_same_run(tmp_path / "alone", whole, exactly=False)
    assert len(column(whole, "tokens")) > 3 and all(25 < tokens <= 45 for tokens in column(whole, "tokens")[:-1])


@pytest.mark.ranks(4)
def test_a_checkpoint_cut_along_three_axes_resumes_on_other_axes(tmp_path):
    shared_project(tmp_path, "granitemoe")
    run(tmp_path, {"shard": 2, "tensor": 2, "expert": 2}, steps=2)
    after = {"replicate": 2, "shard": 2}
    assert_same_run(run(tmp_path, after), run(tmp_path, after, output="whole"), exactly=False)


@pytest.mark.ranks(2)
def test_each_rank_saves_its_own_part_of_all_the_experts(tmp_path):
    checkpoint = run(shared_project(tmp_path, "qwen3_moe"), {"shard": 2, "expert": 2}, steps=1) / "checkpoints/step-1"
    assert stored_shapes(checkpoint)["weight/model.layers.0.mlp.experts.down_proj"] == (8, 32, 16)
    first, second = (file.stat().st_size for file in checkpoint.glob("*.distcp"))
    assert first == pytest.approx(second, rel=0.2)


@pytest.mark.ranks(2)
def test_an_adapter_checkpoint_holds_the_adapter_alone_and_must_match_key_for_key(tmp_path):
    sharded = apply_plan(run_plan(shared_project(tmp_path), {"shard": 2}, adapter=LORA), tmp_path)
    save_checkpoint(sharded, tmp_path / "saved", 1)
    assert all("lora_" in name for name in stored_shapes(tmp_path / "saved" / "step-1"))
    sharded.trainable = dict(sharded.trainable)
    name, weight = sharded.trainable.popitem()
    with pytest.raises(ShardplanError, match=f"holds weight/{name}"):
        load_checkpoint(sharded, tmp_path / "saved")
    sharded.trainable |= {name: weight, "new": torch.zeros(2)}
    with pytest.raises(ShardplanError, match="weight/new"):
        load_checkpoint(sharded, tmp_path / "saved")


@contextmanager
def no_room_on(rank):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_failed_write_leaves_the_last_checkpoint_and_the_model_whole(tmp_path, rank):
    out = run(shared_project(tmp_path), {"shard": 2}, steps=2, keep_checkpoints=1)
    model = (out / "model" / "model.safetensors").read_bytes()
    with no_room_on(rank), pytest.raises(ShardplanError, match=r"cannot write .*step-4: File too large"):
        run(tmp_path, {"shard": 2}, keep_checkpoints=1)
    dist.barrier()
    assert [each.name for each in (out / "checkpoints").iterdir()] == ["step-2"]
    assert (out / "model" / "model.safetensors").read_bytes() == model
    assert_same_run(run(tmp_path, {"shard": 2}), run(tmp_path, {"shard": 2}, output="whole"))


@pytest.mark.ranks(2)
def test_a_write_that_fails_in_the_background_stops_every_rank(tmp_path):
    out = run(shared_project(tmp_path), {"shard": 2}, steps=2)
    with no_room_on(1), pytest.raises(ShardplanError, match=r"cannot write .*step-3: File too large"):
        run(tmp_path, {"shard": 2}, steps=50, checkpoint_every=3)
    dist.barrier()
    assert [each.name for each in (out / "checkpoints").iterdir()] == ["step-2"] and len(column(out, "step")) <= 6


@pytest.mark.ranks(2)
def test_a_background_checkpoint_resumes_on_another_layout_when_one_rank_finds_the_next_damaged(tmp_path):
    out = run(shared_project(tmp_path, "qwen3_moe"), {"shard": 2, "expert": 2}, steps=3, checkpoint_every=1)
    on_first_rank(lambda: zero_the_middle(out / "checkpoints" / "step-3" / "__0_0.distcp"))
    assert_same_run(run(tmp_path, {"tensor": 2}), run(tmp_path, {"shard": 2}, output="whole"), exactly=False)
    assert (out / "checkpoints" / "step-3.damaged").exists()


@pytest.mark.ranks(2)
def test_a_run_that_died_before_its_export_exports_without_training(tmp_path):
    shared_project(tmp_path)
    with mock.patch.object(loop, "export_model", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run(tmp_path, {"shard": 2})
    with mock.patch.object(step_loop, "accumulate_gradients", None):
        out = run(tmp_path, {"replicate": 2})
    assert_same_run(out, run(tmp_path, {"shard": 2}, output="whole"))


@pytest.mark.ranks(2)
def test_ranks_stop_early_together_even_if_their_losses_differ(tmp_path):
    losses = [{"eval_loss": loss} for loss in ([4, 3, 2, 1] if dist.get_rank() else [3, 3])]
    with mock.patch.object(step_loop, "evaluate", side_effect=losses):
        out = run(shared_project(tmp_path), {"shard": 2}, data={"eval": {"rows": 2}}, eval_every=1, patience=1)
    assert column(out, "step") == [1, 2] and (out / "exported_step").read_text() == "2\n"


@pytest.mark.ranks(2)
def test_ranks_with_nothing_to_do_stay_in_step(tmp_path):
    """The last step has one example for two ranks, and evaluation an odd number of micro-batches."""
    shared_project(tmp_path, "qwen3_moe")
    on_first_rank(lambda: write_rows(tmp_path / "valid.jsonl", id_rows(3)))
    settings = {"data": {"eval": {"path": "valid.jsonl"}}, "epochs": 1, "batch_size": 11, "eval_every": 1}
    uneven = run(tmp_path, {"shard": 2, "expert": 2}, micro_batch_tokens=4, **settings)
    together = run(tmp_path, {"tensor": 2}, output="together", **settings)
    assert_same_run(uneven, together, exactly=False)
    assert column(uneven, "eval_loss") == pytest.approx(column(together, "eval_loss"), rel=1e-5)


@pytest.mark.ranks(2)
def test_only_the_first_rank_reads_the_data_and_all_hear_of_its_errors(tmp_path):
    shared_project(tmp_path)
    with mock.patch.object(dataset, "encode_source", wraps=dataset.encode_source) as encode:
        run(tmp_path, {"shard": 2}, steps=1)
        run(tmp_path, {"replicate": 2}, steps=2)
    assert encode.call_count == (dist.get_rank() == 0)
    on_first_rank(lambda: write_rows(tmp_path / "train.jsonl", [{"input_ids": [999]}]))
    with mock.patch.object(loop, "apply_plan", None), pytest.raises(ShardplanError, match="line 1: token 999"):
        run(tmp_path, {"shard": 2}, output="bad")


@pytest.mark.ranks(2)
def test_ranks_with_different_plans_stop_before_anything_is_written(tmp_path):
    with pytest.raises(ShardplanError, match="rank 1 has another plan"):
        run(shared_project(tmp_path), {"shard": 2}, seed=dist.get_rank())
    assert not (tmp_path / "out").exists()


@pytest.mark.ranks(2)
def test_an_output_folder_that_is_not_shared_is_refused(tmp_path):
    own = write_project(tmp_path / f"node{dist.get_rank()}")
    with mock.patch.object(output, "SECONDS_TO_SETTLE", 0.2), pytest.raises(ShardplanError, match="does not see"):
        run(own, {"shard": 2})


@pytest.mark.ranks(2)
def test_an_abandoned_extension_does_not_replace_the_finished_model(tmp_path):
    out = run(shared_project(tmp_path), {"shard": 2}, steps=2)
    model = (out / "model" / "model.safetensors").read_bytes()
    with mock.patch.object(loop, "export_model", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run(tmp_path, {"shard": 2}, steps=3)
    with pytest.raises(ShardplanError, match="step 3, past the end"):
        run(tmp_path, {"shard": 2}, steps=2)
    assert (out / "model" / "model.safetensors").read_bytes() == model


@pytest.mark.ranks(2)
def test_your_own_loop_cannot_lose_what_a_folder_holds(tmp_path):
    sharded = apply_plan(run_plan(shared_project(tmp_path), {"shard": 2}), tmp_path)
    save_checkpoint(sharded, tmp_path / "own" / "checkpoints", 9)
    with pytest.raises(ShardplanError, match="later than step 1"):
        save_checkpoint(sharded, tmp_path / "own" / "checkpoints", 1)
    with pytest.raises(ShardplanError, match="not an earlier export"):
        export_model(sharded, tmp_path / "own", tmp_path)
    assert load_checkpoint(sharded, tmp_path / "own" / "checkpoints").step == 9
