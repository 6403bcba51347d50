"""Context and pipeline parallelism against one plain, unpacked transformers process, gradient by gradient."""

import math
from functools import partial
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import LlamaModel

from shardplan import ShardplanError, apply_plan
from shardplan.runtime import sharded as sharded_module
from shardplan.runtime.parallel.pipeline import sum_between_ends
from shardplan.runtime.parallel.ranks import ranks_on
from shardplan.runtime.weights import loading
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.training.device_checks.collectives import require_collectives
from shardplan.verification.objectives import objective_case
from shardplan.verification.optimizer import compare_optimizer
from shardplan.verification.sharded_run import run_sharded
from tests.jobs import LORA, assert_matches_one_process, plan_for, share_model, verified
from tests.training.test_hybrid import HYBRIDS

DEEP = {"num_hidden_layers": 7}
ATTENTION_LORA = {**LORA, "targets": ["attention"]}
RECOMPUTE = {"activation_checkpointing": True}
BALANCE = {"router_loss": {}}
INTERLEAVED = {"pipeline_schedule": "interleaved"}


def case(model, parallel, label="", slow=False, **sections):
    ranks = math.prod(degree for axis, degree in parallel.items() if axis != "expert")
    name = "-".join([model, *(f"{axis}{degree}" for axis, degree in parallel.items()), *filter(None, [label])])
    if "pipeline" in parallel:
        sections = {"changes": {"n_layer": 7} if model in ("gpt2", "bloom") else DEEP} | sections
    marks = [pytest.mark.ranks(ranks), *([pytest.mark.slow] if slow else [])]
    return pytest.param(model, parallel, sections, marks=marks, id=name)


def in_full_and_with_lora(*layouts):
    """On untied and tied models. One of each layout's four cases is quick, and the layouts take turns."""
    kinds = list(product((True, False), (False, True)))
    for (place, parallel), (is_tied, has_lora) in product(enumerate(layouts), kinds):
        is_quick = (is_tied, has_lora) == kinds[place % len(kinds)]
        models = ("qwen3_moe", "granitemoe") if "expert" in parallel else ("llama", "tied_llama")
        adapter = {"adapter": ATTENTION_LORA if "expert" in parallel else LORA} if has_lora else {}
        yield case(models[is_tied], parallel, "lora" * has_lora, slow=not is_quick, **adapter)


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        *in_full_and_with_lora(
            {"context": 2},
            {"context": 4},
            {"context": 2, "shard": 2},
            {"context": 2, "tensor": 2},
            {"context": 2, "shard": 2, "expert": 2},
        ),
        case("llama", {"context": 3}, "uneven-heads"),
        case("gemma2", {"context": 4}, "window-and-cap", train=RECOMPUTE),
        case("gpt_oss", {"context": 3}, "sinks"),
        case("gpt2", {"context": 2}),
        case("qwen3_moe", {"context": 2, "expert": 2}, "balance", train=BALANCE),
        case("qwen3", {"context": 2, "replicate": 2}, "ignored", sharding={"ignore": ["model.norm"]}),
        case("llama", {"context": 2}, "scores", adapter=[LORA, {"scheme": "mlp_head", "out_features": 3}]),
    ],
)
def test_context_matches_one_process(model, parallel, sections):
    assert_matches_one_process(model, parallel, **sections)


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        *in_full_and_with_lora(
            {"pipeline": 2},
            {"pipeline": 3},
            {"pipeline": 2, "shard": 2},
            {"pipeline": 2, "shard": 2, "expert": 2},
            {"pipeline": 2, "context": 2},
        ),
        case("tied_llama", {"pipeline": 3}, "interleaved", sharding=INTERLEAVED, train=RECOMPUTE),
        case("tied_llama", {"pipeline": 2, "shard": 2}, "interleaved", sharding=INTERLEAVED),
        case("llama", {"pipeline": 2, "shard": 2}, "deferred", sharding=INTERLEAVED | {"defer_reduction": True}),
        case("tied_llama", {"pipeline": 2, "tensor": 2}, train={"activation_checkpointing": "selective"}),
        case("tied_llama", {"pipeline": 2, "replicate": 2}, "offload", train={"activation_offload": True}),
        case("granitemoe", {"pipeline": 2, "shard": 2, "expert": 2}, "balance", train=RECOMPUTE | BALANCE),
        case("qwen3_moe", {"pipeline": 2}, "balance", sharding=INTERLEAVED, train=BALANCE),
        case("gpt2", {"pipeline": 2}),
        case("bloom", {"pipeline": 2}, "padded"),
        case("llama", {"pipeline": 2}, "norms-without-weights", changes=DEEP | {"model_type": "olmo"}),
        case("llama", {"pipeline": 3}, "only-the-last-stage", adapter={"scheme": "mlp_head", "out_features": 3}),
        case("tied_llama", {"pipeline": 2}, "only-the-first-stage", adapter={**LORA, "layers": [0]}),
        case("tied_llama", {"pipeline": 2}, "qlora", adapter={**LORA, "scheme": "qlora"}),
    ],
)
def test_pipeline_matches_one_process(model, parallel, sections):
    assert_matches_one_process(model, parallel, **sections)


@pytest.mark.parametrize(
    ("name", "degree"),
    [
        *(pytest.param(name, 3, marks=pytest.mark.ranks(3)) for name in ("qwen3_5", "nemotron_h")),
        *(pytest.param(name, 2, marks=[pytest.mark.ranks(2), pytest.mark.slow]) for name in HYBRIDS),
    ],
)
def test_convolutions_and_scans_are_split_by_heads(name, degree):
    assert_matches_one_process(HYBRIDS[name], {"context": degree})


@pytest.mark.ranks(2)
def test_positions_are_rescaled_by_the_whole_example_on_every_rank(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    share_model(tmp_path / "model", "llama", rope_parameters=rope, max_position_embeddings=6)
    sections = {"data": {"path": "unused", "max_length": 24}, "train": {"optimizer": {"name": "sgd", "lr": 0.1}}}
    plans = [plan_for(tmp_path, parallel, **sections) for parallel in ({"context": 2}, {"shard": 2})]
    assert [plan.forward.batching for plan in plans] == ["single", "single"]
    found, expected = (run_sharded(plan, tmp_path, objective_case(plans[1]).steps[:1]) for plan in plans)
    torch.testing.assert_close(found.gradients, expected.gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("parallel", "optimizer"),
    [
        ({"pipeline": 2, "context": 2}, {"name": "muon"}),
        ({"pipeline": 2, "replicate": 2}, {"name": "muon", "master_weights": False}),
    ],
)
def test_optimizers_that_depend_on_shards_match_torch(parallel, optimizer, tmp_path):
    share_model(tmp_path / "model", "tied_llama")
    plan = plan_for(tmp_path, parallel, train={"optimizer": optimizer}, precision="bf16")
    found = compare_optimizer(plan, tmp_path)
    assert found is None or (found and not [each for each in found if not each.ok])


@pytest.mark.ranks(2)
def test_a_rank_reads_and_keeps_only_its_own_stage(tmp_path):
    share_model(tmp_path / "model", "tied_llama")
    with patch.object(loading, "initial_values", wraps=loading.initial_values) as read:
        sharded = apply_plan(plan_for(tmp_path, {"pipeline": 2}), tmp_path)
    rank = sharded.ranks.rank
    names = {name for name, _ in sharded.module.named_parameters()}
    own = {name for name in names if f".layers.{rank}." in name or "embed" in name} | (
        {"model.norm.weight"} if rank else set()
    )
    assert {call.args[0].name for call in read.call_args_list} == set(sharded.parameters) == own
    assert all(sharded.module.get_parameter(name).untyped_storage().nbytes() == 4 for name in names - own)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["context", "pipeline"])
def test_a_loop_of_the_callers_own_is_stopped(axis, tmp_path):
    share_model(tmp_path / "model", "llama")
    sharded = apply_plan(plan_for(tmp_path, {axis: 2}), tmp_path)
    with pytest.raises(ShardplanError, match=f"under {axis}=2"):
        sharded.module(input_ids=torch.tensor([[5, 6, 7]]))


@pytest.mark.ranks(3)
def test_the_device_check_sends_to_the_next_stage():
    ranks = ranks_on(Mesh.of(Parallel(pipeline=3)), torch.device("cpu"))
    require_collectives(ranks)
    send = dist.isend
    garbling = patch.object(dist, "isend", lambda tensor, *others: send(tensor + 1, *others))
    with garbling, pytest.raises(ShardplanError, match="over the pipeline axis gave a wrong result"):
        require_collectives(ranks)


@pytest.mark.ranks(2)
def test_verify_finds_ends_whose_copies_of_a_tied_gradient_differ():
    def only_in_the_last(gradient, ranks):
        sum_between_ends(gradient if ranks.rank else gradient.clone(), ranks)

    with patch.object(sharded_module, "sum_between_ends", only_in_the_last):
        found = verified("tied_llama", {"pipeline": 2}, changes=DEEP)
    if found is not None:
        wrong = {each.name for each in found if each.quantity == "gradient" and each.from_step == 1}
        assert wrong == {"model.embed_tokens.weight"}


def _halved(block, *inputs, **options):
    return block(*inputs, **options) / 2


class _HalvingBlocks(torch.nn.ModuleList):
    """Stands for a decoder's loop that halves the hidden states after its fourth block, deeper than any probe."""

    def __getitem__(self, index):
        if not isinstance(index, slice):
            return super().__getitem__(index)
        return [partial(_halved, block) if place == 3 else block for place, block in enumerate(self)]


@pytest.mark.ranks(2)
def test_what_a_model_does_between_two_stages_counts_once(tmp_path):
    plain = LlamaModel.__init__

    def halving(self, config):
        plain(self, config)
        self.layers = _HalvingBlocks(self.layers)

    with patch.object(LlamaModel, "__init__", halving):
        share_model(tmp_path / "model", "llama", **DEEP)
        sections = {"data": {"path": "unused", "max_length": 24}, "train": {"optimizer": {"name": "sgd", "lr": 0.1}}}
        piped = plan_for(tmp_path, {"pipeline": 2}, sharding={"pipeline_stages": [4, 3]}, **sections)
        plans = piped, plan_for(tmp_path, {"shard": 2}, **sections)
        found, expected = (run_sharded(plan, tmp_path, objective_case(piped).steps[:1]) for plan in plans)
    torch.testing.assert_close(found.gradients, expected.gradients, rtol=1e-4, atol=1e-6)
