import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from shardplan.runtime.weights.model_init import initialize_on_meta
from shardplan.schemas.origins import Normal, Uniform


@pytest.mark.parametrize(
    ("initialize", "expected"),
    [
        (lambda weight: weight.uniform_(-1, 1).div_(4), Uniform(low=-0.25, high=0.25)),
        (lambda weight: weight.normal_(1, 2).mul_(0.5), Normal(mean=0.5, std=1)),
        (lambda weight: weight.normal_(0, 3)[0].zero_(), Normal(std=3)),
        (lambda weight: weight.uniform_(-0.95, 0.95).erfinv_().mul_(0.03), None),
    ],
    ids=["divided", "multiplied", "padding-row", "not-plain"],
)
def test_a_large_weights_distribution_follows_its_initialiser(initialize, expected):
    class Model(LlamaForCausalLM):
        def _init_weights(self, module):
            if module is self.lm_head:
                initialize(module.weight)

    with torch.device("meta"):
        model = Model(LlamaConfig(hidden_size=64, num_attention_heads=2, num_hidden_layers=1, intermediate_size=8))
    assert initialize_on_meta(model, seed=0, random_weights=True)["lm_head.weight"] == expected
