"""Work that the ranks share is done once, and gives the bits that one process gives."""

import errno
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardplan import ShardplanError, apply_plan, export_model
from shardplan.runtime import apply
from shardplan.runtime.adapters import quantized_linear
from shardplan.runtime.adapters.start import computed_starts
from shardplan.runtime.compat.torch import local, whole
from shardplan.runtime.parallel import transfer
from shardplan.runtime.parallel.control import from_every_rank
from shardplan.runtime.parallel.ranks import wait_at_most
from shardplan.runtime.saving import export, merging, weight_writer
from shardplan.runtime.saving.checkpoint_reader import CheckpointReader
from shardplan.runtime.saving.checkpoints import load_checkpoint, save_checkpoint
from shardplan.runtime.weights import base_digest
from shardplan.runtime.weights.files import WeightFiles
from shardplan.runtime.weights.loading import whole_box
from tests.adapters.models import IA3, MODELS, QLORA, lora
from tests.jobs import plan_for, share_model

CPU = torch.device("cpu")


def calls_by_rank(spy):
    return from_every_rank(lambda: spy.call_count)


@pytest.mark.ranks(4)
def test_each_matrix_is_quantised_by_one_rank_of_its_stage(tmp_path):
    share_model(tmp_path / "model", MODELS["wide_llama"])
    plan = plan_for(tmp_path, {"pipeline": 2, "shard": 2}, adapter=QLORA)
    with mock.patch.object(quantized_linear, "pack", wraps=quantized_linear.pack) as pack:
        apply_plan(plan, tmp_path)
    assert calls_by_rank(pack) == [4, 3, 4, 3]  # a block has seven


@pytest.mark.ranks(2)
@pytest.mark.parametrize("parallel", [{"shard": 2}, {"replicate": 2}])
def test_computed_weights_are_those_of_one_process(tmp_path, parallel):
    share_model(tmp_path / "model", MODELS["wide_llama"], num_hidden_layers=1)
    plan = plan_for(tmp_path, parallel, adapter=QLORA | {"dora": True, "targets": ["q_proj", "up_proj"]})
    with mock.patch.object(transfer, "GATHER_PIECE_BYTES", 1000):
        sharded = apply_plan(plan, tmp_path)
    model, read_base = apply.planned_model(plan, tmp_path)
    apply.adapt(model, plan)
    alone = computed_starts(model, plan, read_base, CPU)
    assert len(alone) == 7 + 2  # an odd number, so a rank has nothing to do in the last turn
    for name, compute in alone.items():
        assert whole(sharded.parameters[name], CPU).equal(compute(whole_box(sharded.parameters[name].shape))), name


@pytest.mark.ranks(2)
def test_a_rank_reads_only_its_part_of_each_expert(tmp_path):
    plain = share_model(tmp_path / "model", "qwen3_moe")
    plan = plan_for(tmp_path, {"shard": 2})
    _, read_base = apply.planned_model(plan, tmp_path)
    sizes, real_read = [], WeightFiles.read

    def counted(*arguments):
        sizes.append((part := real_read(*arguments)).numel())
        return part

    experts = [each for each in plan.layout.parameters if len(each.shape) == 3]
    assert experts
    for planned in experts:
        _, rows, columns = planned.shape
        for span in (range(3), range(rows // 2 - 1, rows // 2 + 2), range(rows - 3, rows)):
            sizes.clear()
            with mock.patch.object(WeightFiles, "read", counted):
                part = read_base(planned.origin, planned.shape, (range(1, 3), span, range(2, columns)))
            assert part.equal(plain.get_parameter(planned.name)[1:3, span.start : span.stop, 2:])
            assert sum(sizes) == part.numel()


def with_random_adapters(plan, folder):
    sharded = apply_plan(plan, folder)
    for weight in sharded.trainable.values():
        local(weight.detach()).add_(0.1 * torch.randn(local(weight).shape, generator=torch.manual_seed(0)))
    return sharded


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel", "adapter"),
    [
        ("gpt2", {"replicate": 2}, [lora(dora=True, merge=True), IA3 | {"merge": True}]),
        ("llama", {"tensor": 2}, lora(merge=True)),
    ],
)
def test_each_weight_is_merged_by_one_rank_as_one_process_merges_it(tmp_path, model, parallel, adapter):
    share_model(tmp_path / "model", model)
    plan = plan_for(tmp_path, parallel, adapter=adapter, precision="bf16")
    sharded = with_random_adapters(plan, tmp_path)
    with (
        mock.patch.object(merging, "stochastic_bf16", wraps=merging.stochastic_bf16) as rounding,
        mock.patch.object(transfer, "GATHER_PIECE_BYTES", 1000),
        mock.patch.object(weight_writer, "EXPORT_FILE_BYTES", 20_000),
    ):
        export_model(sharded, tmp_path / "shared", tmp_path)
        shared = calls_by_rank(rounding)
        with mock.patch.object(merging, "weights_to_merge", return_value=set()):
            export_model(sharded, tmp_path / "alone", tmp_path)
    assert min(shared) > 0
    assert calls_by_rank(rounding) == [shared[0] + sum(shared), shared[1]]
    files = sorted((tmp_path / "alone").glob("model*"))
    assert len(files) > 2
    for file in files:
        assert file.read_bytes() == (tmp_path / "shared" / file.name).read_bytes(), file.name


@pytest.mark.ranks(2)
def test_a_gather_keeps_the_sign_of_zero(tmp_path):
    share_model(tmp_path / "model", "llama")
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2}), tmp_path)
    local(sharded.parameters["lm_head.weight"].detach()).fill_(-0.0)
    export_model(sharded, tmp_path / "out", tmp_path)
    assert load_file(tmp_path / "out/model.safetensors")["lm_head.weight"].signbit().all()


@pytest.mark.ranks(2)
def test_a_disk_that_fills_in_the_middle_of_an_export_stops_every_rank(tmp_path):
    share_model(tmp_path / "model", "llama")
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2}), tmp_path)
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with (
        mock.patch.multiple(weight_writer, save_file=full, EXPORT_FILE_BYTES=1),
        pytest.raises(ShardplanError, match="No space left"),
    ):
        export_model(sharded, tmp_path / "out", tmp_path)


@contextmanager
def slow_once(owner, name, rank):
    """On that rank, the first call takes longer than the collectives' timeout."""
    real, delays = getattr(owner, name), [3] if dist.get_rank() == rank else []

    def slow(*arguments, **options):
        time.sleep(delays.pop() if delays else 0)
        return real(*arguments, **options)

    with mock.patch.object(owner, name, slow):
        yield
    assert not delays


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_slow_rank_is_waited_for_past_the_timeout(tmp_path):
    share_model(tmp_path / "model", MODELS["wide_llama"])
    plan = plan_for(tmp_path, {"shard": 2}, adapter=QLORA | {"merge": True}, precision="bf16")
    sharded = apply_plan(plan, tmp_path)
    save_checkpoint(sharded, tmp_path / "checkpoints", 1)
    wait_at_most(sharded.ranks, 2)
    try:
        with (
            slow_once(quantized_linear, "pack", 1),
            slow_once(apply, "fill_parameters", 1),
            mock.patch.object(base_digest, "base_weight_files", return_value={}),  # as for a model on the hub
            slow_once(CheckpointReader, "read_data", 1),
            slow_once(export, "save_adapters", 0),
            slow_once(merging, "stochastic_bf16", 1),
            slow_once(weight_writer, "save_file", 0),
            mock.patch.object(weight_writer, "EXPORT_FILE_BYTES", 1),
        ):
            sharded = apply_plan(plan, tmp_path)
            assert sharded.total(1) == 2
            assert load_checkpoint(sharded, tmp_path / "checkpoints").step == 1
            export_model(sharded, tmp_path / "out", tmp_path)
    finally:
        wait_at_most(sharded.ranks, 180)
