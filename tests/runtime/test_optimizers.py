"""The optimizers on any layout, against torch's and bitsandbytes' own in one process."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardplan.runtime.apply import apply_plan
from shardplan.runtime.compat.torch import like, local, whole
from shardplan.runtime.optimizers import muon
from shardplan.runtime.optimizers.adamw_8bit import levels_of
from shardplan.runtime.saving.checkpoints import load_checkpoint, save_checkpoint
from shardplan.runtime.weights.random_init import random_shard
from shardplan.schemas import optimizers
from shardplan.schemas.origins import Normal
from shardplan.schemas.plan import muon as muon_plan
from shardplan.verification.objectives import objective_case
from shardplan.verification.optimizer import compare_optimizer
from shardplan.verification.sharded_run import run_sharded
from tests.jobs import CONFIGS, LORA, plan_for, share_model, verified

MUON = {"name": "muon", "weight_decay": 0.1}
SPECTRAL = MUON | {"scaling": "spectral"}
EIGHT_BIT = {"name": "adamw_8bit", "weight_decay": 0.1}
IN_BF16 = {"master_weights": False}
LORA_PLUS = {"groups": [{"targets": ["lora_B"], "lr_ratio": 4}]}
# Its matrices are large enough for 8-bit state, and their shards end in the middle of a block of scales.
WIDE = {"hidden_size": 72, "intermediate_size": 100, "moe_intermediate_size": 20}
EXPERTS = {"shard": 2, "tensor": 2, "expert": 2}


def on(parallel, *values):
    ranks = parallel.get("replicate", 1) * parallel.get("shard", 1) * parallel.get("tensor", 1)
    return pytest.param(parallel, *values, marks=pytest.mark.ranks(ranks))


def plan_with(folder, parallel, optimizer, **sections):
    precision = "fp32" if optimizer.get("master_weights", True) else "bf16"
    train = {"optimizer": optimizer} | sections.pop("train", {})
    return plan_for(folder, parallel, train=train, precision=precision, **sections)


def feed(sharded, step):
    """Gradients that do not depend on the layout. Their size differs from row to row, as real ones do."""
    for shard in sharded.optimizer.shards.values():
        planned, weight = shard.planned, local(shard.parameter)
        gradient = random_shard(Normal(std=1.0), planned.name, planned.shape, shard.box, step)
        rows = 1 + torch.tensor(shard.box[0]).view(-1, *[1] * (gradient.ndim - 1)) % 5
        shard.parameter.grad = like(shard.parameter, (gradient * rows).view_as(weight).to(weight.dtype))


def trained(sharded, steps):
    for step in steps:
        feed(sharded, step)
        sharded.optimizer.step()
    return {name: whole(each, sharded.ranks.device).float().clone() for name, each in sharded.trainable.items()}


@pytest.mark.parametrize(
    ("parallel", "model", "optimizer", "sections"),
    [
        on({"shard": 3}, "qwen3_moe", MUON | {"nesterov": False, "ns_steps": 3}, {}),
        on({"shard": 2}, "gpt_oss", MUON | IN_BF16, {"sharding": {"cpu_offload": True}}),
        on({"replicate": 2, "shard": 2}, "gpt2", MUON, {}),
        on({"replicate": 2, "tensor": 2}, "qwen3_moe", MUON, {"sharding": {"ignore": ["model.layers.0"]}}),
        on({"shard": 4, "expert": 2}, "qwen3_moe", MUON | LORA_PLUS, {"adapter": LORA}),
        on(EXPERTS, "qwen3_moe", MUON, {"sharding": {"dims": {"model.layers.*.mlp.experts.down_proj": 2}}}),
        on({"shard": 2}, "gpt_oss", SPECTRAL, {}),
        on(EXPERTS, "qwen3_moe", EIGHT_BIT, {}),
        on({"shard": 3}, "llama", EIGHT_BIT | IN_BF16, {}),
        on({"shard": 2}, "llama", IN_BF16 | {"weight_decay": 0.1}, {}),
        on({"shard": 2}, "llama", IN_BF16 | {"name": "sgd", "momentum": 0.9}, {}),
        on({"shard": 2}, "qwen3_moe", LORA_PLUS, {"adapter": LORA}),
    ],
)
def test_updates_match_torch(parallel, model, optimizer, sections, tmp_path):
    share_model(tmp_path / "model", CONFIGS[model] | ({} if model in ("gpt2", "gpt_oss") else WIDE))
    # Several pieces in a tensor, and several batches in a stack of matrices.
    with patch.dict(optimizers.PIECE_ELEMENTS, cpu=1024), patch.object(muon_plan, "_ELEMENTS_AT_ONCE", 3000):
        found = compare_optimizer(plan_with(tmp_path, parallel, optimizer, **sections), tmp_path)
    assert found is None or (found and not [each for each in found if not each.ok])


@pytest.mark.ranks(2)
def test_orthogonalising_each_shard_apart_is_found(tmp_path):
    share_model(tmp_path / "model", "llama")
    with patch.object(muon, "on_whole_matrices", lambda function, *_: function):
        found = compare_optimizer(plan_with(tmp_path, {"shard": 2}, MUON), tmp_path)
    assert found is None or all(each.ok != each.name.endswith("proj.weight") for each in found)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel", "sizes"),
    [
        ("gpt2", {"shard": 2}, {"mlp.c_fc.weight": (32, 128), "mlp.c_proj.weight": (128, 32)}),
        ("llama", {"tensor": 2}, {"mlp.up_proj.weight": (32, 48), "k_proj.weight": (32, 16)}),
    ],
)
def test_spectral_scaling_follows_a_layers_inputs_and_outputs(model, parallel, sizes, tmp_path):
    share_model(tmp_path / "model", model)

    def updates(scaling):
        sharded = apply_plan(plan_with(tmp_path, parallel, {"name": "muon", "lr": 1, "scaling": scaling}), tmp_path)
        start = trained(sharded, [])
        return {name: weight - start[name] for name, weight in trained(sharded, [0]).items()}

    usual, spectral = updates("adamw"), updates("spectral")
    for end, (inputs, outputs) in sizes.items():
        name = next(each for each in usual if each.endswith(end))
        orthogonal = usual[name] / (0.2 * max(inputs, outputs) ** 0.5)
        torch.testing.assert_close(spectral[name], orthogonal * (outputs / inputs) ** 0.5)


def plain_muon_run(model, steps, lr, decay, replayed=None):
    """Stock transformers and torch's optimizers, with each expert as a matrix of its own. Returns the last weights
    and each step's gradients. With `replayed`, the optimizers get those gradients in place of the model's."""
    named = dict(model.named_parameters())
    hidden = [each for name, each in named.items() if ".layers." in name and each.ndim > 1]
    others = [each for name, each in named.items() if ".layers." not in name or each.ndim == 1]
    matrices = [matrix for each in hidden for matrix in each.detach().view(-1, *each.shape[-2:])]
    groups = [{"params": [each], "weight_decay": decay if each.ndim > 1 else 0.0} for each in others]
    both = torch.optim.Muon(matrices, lr, decay, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(groups, lr)
    by_step = []
    for step, batch in enumerate(steps):
        for example in batch.fetch(range(len(batch.lengths))):
            logits = model(torch.tensor([example.input_ids])).logits[0, :-1]
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(example.labels[1:]), reduction="sum")
            (loss / batch.label_count).backward()
        by_step.append({name: each.grad.clone() for name, each in named.items()})
        for name, each in named.items() if replayed else ():
            each.grad = replayed[step][name]
        gradients = (gradient for each in hidden for gradient in each.grad.view(-1, *each.shape[-2:]))
        for matrix, gradient in zip(matrices, gradients, strict=True):
            matrix.grad = gradient
        for optimizer in both:
            optimizer.step()
        model.zero_grad()
    return {name: each.detach() for name, each in named.items()}, by_step


@pytest.mark.parametrize("parallel", [on({"shard": 3}), on(EXPERTS)])
def test_three_steps_of_muon_equal_one_plain_process(parallel, tmp_path):
    model = share_model(tmp_path / "model", "qwen3_moe", vocab_size=512)
    plan = plan_with(tmp_path, parallel, MUON | {"lr": 1e-3}, train={"clip": {"max_norm": 0}})
    steps = objective_case(plan).steps
    with patch.object(
        muon, "rounded_to_bf16", lambda values: values
    ):  # multiplies in bf16, as a GPU and torch's Muon do
        found = run_sharded(plan, tmp_path, steps)
    if dist.get_rank():
        return

    def worst(ours, theirs, start=found.start):
        return max(float((ours[name] - theirs[name]).norm() / (theirs[name] - start[name]).norm()) for name in ours)

    def overall(ours, theirs):
        def joined(weights):
            return {"all": torch.cat([weights[name].flatten() for name in ours])}

        return worst(joined(ours), joined(theirs), joined(found.start))

    def plain(replayed=None):
        return plain_muon_run(deepcopy(model), steps, lr=1e-3, decay=0.1, replayed=replayed)

    expected, gradients = plain()
    assert len(gradients) == 3
    on_our_gradients, _ = plain(found.gradients)
    # The iterations are in bf16, and amplify its rounding. This is how far the plain run moves from itself when its
    # weights start about one fp32 step away.
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.mul_(1 + 2e-7 * torch.randn_like(weight))
    own_rounding = overall(plain()[0], expected)
    for name, gradient in gradients[0].items():
        assert (found.gradients[0][name] - gradient).norm() <= 1e-4 * gradient.norm(), name
    assert worst(found.end, on_our_gradients) < 1e-4
    assert overall(found.end, expected) < 3 * own_rounding < 0.1


@pytest.mark.ranks(2)
def test_8_bit_state_of_a_shard_is_that_of_bitsandbytes(tmp_path):
    from bitsandbytes.optim import AdamW8bit

    share_model(tmp_path / "model", "llama", **WIDE)
    sharded = apply_plan(plan_with(tmp_path, {"shard": 2}, EIGHT_BIT | {"lr": 0.01}), tmp_path)
    parameter = sharded.trainable["lm_head.weight"]
    twin = torch.nn.Parameter(local(parameter).detach().clone())
    theirs = AdamW8bit([twin], lr=0.01, weight_decay=0.1)
    for step in range(5):
        feed(sharded, step)
        twin.grad = local(parameter.grad).clone()
        sharded.optimizer.step()
        theirs.step()
    assert torch.equal(local(parameter), twin)
    assert sharded.optimizer.shards["lm_head.weight"].state["exp_avg_sq"].dtype == torch.uint8


@pytest.mark.ranks(2)
def test_bf16_weights_keep_updates_that_are_far_below_their_rounding_and_replicas_stay_equal(tmp_path):
    share_model(tmp_path / "model", "llama")
    sharded = apply_plan(plan_with(tmp_path, {"replicate": 2}, IN_BF16 | {"lr": 1e-4}), tmp_path)
    parameter = sharded.trainable["lm_head.weight"]
    weight = local(parameter).detach().fill_(1.5)
    torch.manual_seed(dist.get_rank())
    for _ in range(200):
        parameter.grad = like(parameter, torch.ones_like(weight))
        sharded.optimizer.step()
    assert weight.dtype == torch.bfloat16
    assert 1.5 - weight.float().mean() == pytest.approx(200 * 1e-4, rel=0.03)
    copies = [torch.empty_like(weight) for _ in range(2)]
    dist.all_gather(copies, weight)
    assert torch.equal(*copies)


ALONE = pytest.param({}, marks=[pytest.mark.ranks(1), pytest.mark.slow])


@pytest.mark.parametrize("parallel", [ALONE, on({"shard": 2}), on({"replicate": 2}), on({"tensor": 2})])
def test_gradients_in_bf16_are_as_good_as_the_stock_models(parallel):
    found = verified("tied_llama", parallel, precision="bf16", train={"optimizer": IN_BF16})
    assert found is None or (found and not [each for each in found if not each.ok])


def second_moments(sharded):
    moments = {}
    for name, shard in sharded.optimizer.shards.items():
        if (codes := shard.state["exp_avg_sq"]).dtype == torch.uint8:
            scales = shard.state["exp_avg_sq_scales"].repeat_interleave(256)[: codes.numel()].view_as(codes)
            values = levels_of("exp_avg_sq", codes.device)[codes.int()] * scales
            moments[name] = whole(like(shard.parameter, values), codes.device)
    return moments


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "optimizer", [EIGHT_BIT | IN_BF16, *(pytest.param(each, marks=pytest.mark.slow) for each in (EIGHT_BIT, MUON))]
)
def test_a_checkpoint_resumes_exactly_on_its_layout_and_within_rounding_on_others(optimizer, tmp_path):
    share_model(tmp_path / "model", CONFIGS["qwen3_moe"] | WIDE)
    settings = optimizer | {"lr": 0.1}
    with patch.dict(optimizers.PIECE_ELEMENTS, cpu=1024):
        first = apply_plan(plan_with(tmp_path, EXPERTS, settings), tmp_path)
        start = trained(first, range(3))
        save_checkpoint(first, tmp_path / "saved", 3)
        moments = second_moments(first) if optimizer != MUON else {}
        assert moments or optimizer == MUON
        expected = trained(first, range(3, 5))
        for parallel in (EXPERTS, {"shard": 4}, {"replicate": 4}):
            resumed = apply_plan(plan_with(tmp_path, parallel, settings), tmp_path)
            load_checkpoint(resumed, tmp_path / "saved")
            for name, found in (second_moments(resumed) if moments else {}).items():
                assert (found - moments[name]).norm() <= 0.02 * moments[name].norm(), name
            for name, found in trained(resumed, range(3, 5)).items():
                of_state = 0.05 * (expected[name] - start[name]).norm()
                of_weights = 0 if optimizer.get("master_weights", True) else 2**-7 * found.norm()
                limit = 0 if parallel == EXPERTS else of_state + of_weights
                assert (found - expected[name]).norm() <= limit, (parallel, name)
