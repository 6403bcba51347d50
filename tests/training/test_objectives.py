"""What an objective gets from the model, on a new objective: one that weighs each example in its own way."""

import pytest
import torch
from torch.nn.functional import logsigmoid

from shardplan import ShardplanError, apply_plan
from shardplan.data.examples import IGNORED, Example, StepBatch
from shardplan.runtime.compat.torch import whole
from shardplan.schemas.plan.forward import ChunkedLoss, ModelLoss
from shardplan.training.objectives import objective_for
from shardplan.training.objectives.tokens import TokenObjective
from shardplan.training.step import accumulate_gradients
from tests.jobs import id_rows, plan_for, share_model

pytestmark = pytest.mark.ranks(2)

EXAMPLES = [Example(row["input_ids"], [IGNORED] * 2 + row["input_ids"][2:]) for row in id_rows(10)]
PAIRS = list(zip(EXAMPLES[::2], EXAMPLES[1::2], strict=True))


def pair_loss(log_probs, hidden_states):
    return -logsigmoid(0.05 * (log_probs[::2] - log_probs[1::2])).sum() + 0.01 * hidden_states.sin().sum()


class PairObjective(TokenObjective):
    def collate(self, pairs, device):
        return super().collate([example for pair in pairs for example in pair], device)

    def loss(self, outputs):
        hidden_states = outputs.hidden_states()[outputs.batch.real.bool()]
        return pair_loss(outputs.log_probs(), hidden_states)


def plain_loss(model, pair):
    log_probs, hidden_states = [], []
    for example in pair:
        output = model(torch.tensor([example.input_ids]), output_hidden_states=True, use_cache=False)
        by_token = output.logits[0, 1:-1].log_softmax(dim=-1)
        log_probs.append(by_token.gather(1, torch.tensor(example.labels[2:])[:, None]).sum())
        hidden_states.append(output.hidden_states[-1][0])
    return pair_loss(torch.stack(log_probs), torch.cat(hidden_states))


def with_kernels(plan, **changes):
    return plan.model_copy(update={"forward": plan.forward.model_copy(update=changes)})


@pytest.mark.parametrize(
    ("model", "parallel", "kernel", "batching", "sharding"),
    [
        ("gemma2", {"shard": 2}, "chunked", "packed", {}),
        ("llama", {"shard": 2}, "chunked", "padded", {"units": {"lm_head": "free_full_weight"}}),
        ("tied_llama", {"tensor": 2}, "chunked", "packed", {}),
        ("granitemoe", {"shard": 2, "expert": 2}, "chunked", "packed", {}),
        ("llama", {"replicate": 2}, "model_logits", "padded", {}),
        ("qwen3", {"tensor": 2}, "model_logits", "packed", {}),
    ],
)
def test_log_probs_and_hidden_states_match_one_process(tmp_path, model, parallel, kernel, batching, sharding):
    plain = share_model(tmp_path / "model", model)
    plan = plan_for(tmp_path, parallel, sharding=sharding, train={"micro_batch_tokens": 64})
    loss = plan.forward.loss.model_copy(update={"chunk_tokens": 7}) if kernel == "chunked" else ModelLoss()
    sharded = apply_plan(with_kernels(plan, loss=loss, batching=batching), tmp_path)
    lengths = [sum(len(example.input_ids) for example in pair) for pair in PAIRS]
    batch = StepBatch(lengths, len(PAIRS), lambda indices: [PAIRS[index] for index in indices])

    found = accumulate_gradients(sharded, PairObjective(sharded.module, sharded.plan.forward), batch)
    expected = sum(plain_loss(plain, pair) for pair in PAIRS) / len(PAIRS)
    expected.backward()

    torch.testing.assert_close(found.sum(), expected)
    for name, parameter in sharded.trainable.items():
        gradient = whole(parameter.grad, sharded.ranks.device)
        torch.testing.assert_close(gradient, plain.get_parameter(name).grad, rtol=1e-4, atol=1e-6, msg=name)


@pytest.mark.parametrize("batching", ["packed", "padded"])
def test_both_kernels_leave_a_learned_prompt_out_of_the_hidden_states(tmp_path, batching):
    share_model(tmp_path / "model", "llama")
    adapter = {"scheme": "ptuning", "virtual_tokens": 3, "embedding_dim": 8, "bottleneck_dim": 8}
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2}, adapter=adapter), tmp_path)
    assert isinstance(sharded.plan.forward.loss, ChunkedLoss)
    losses = []
    for kernel in (sharded.plan.forward.loss, ModelLoss()):
        objective = PairObjective(sharded.module, with_kernels(sharded.plan, loss=kernel, batching=batching).forward)
        with sharded.evaluating(), objective(objective.collate(PAIRS[:2], sharded.ranks.device)) as found:
            losses.append(found.summed)
    torch.testing.assert_close(*losses)


def test_a_model_that_caps_its_logits_otherwise_than_planned_is_refused(tmp_path):
    share_model(tmp_path / "model", "gemma2")
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2}), tmp_path)
    sharded.module.config.final_logit_softcapping = 20.0
    with pytest.raises(ShardplanError, match="scales or caps its logits"):
        accumulate_gradients(sharded, objective_for(sharded), StepBatch.of(EXAMPLES))


def test_two_models_in_one_process_keep_their_own_packed_lengths(tmp_path):
    share_model(tmp_path / "model", "llama")
    plan = plan_for(tmp_path, {"replicate": 2}, train={"activation_checkpointing": True})

    def gradients(is_interrupted):
        sharded, other = apply_plan(plan, tmp_path), apply_plan(plan, tmp_path)
        objective, other_objective, device = objective_for(sharded), objective_for(other), sharded.ranks.device
        with sharded.micro_batch(), objective(objective.collate(EXAMPLES[:3], device)) as losses:
            if is_interrupted:
                with other.evaluating(), other_objective(other_objective.collate(EXAMPLES[2::-1], device)):
                    pass
            losses.summed.backward()
        return [whole(each.grad, device) for each in sharded.trainable.values()]

    torch.testing.assert_close(gradients(is_interrupted=True), gradients(is_interrupted=False), rtol=0, atol=0)
