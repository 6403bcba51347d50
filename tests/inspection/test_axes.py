"""Which models the probe allows under context and pipeline parallelism, and what `check` says of the others."""

import pytest
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaModel

from shardplan import compile_spec
from shardplan.models.inspect import inspect_files
from shardplan.models.sources import ModelFiles
from shardplan.schemas.graph.sources import FolderSource
from tests.jobs import CONFIGS, spec_for, untraced, write_config

RWKV = {"model_type": "rwkv", "vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2}


def error_of(folder, model, parallel, **sections):
    write_config(folder / "model", model)
    with untraced():
        (error,) = compile_spec(spec_for(parallel, init="random", **sections), folder).failure()
    return error


@pytest.mark.parametrize(
    ("model", "parallel", "sections", "code", "words"),
    [
        ("mamba", {"context": 2}, {}, "context-unsupported", "cannot be packed"),
        ("llama", {"context": 2}, {"adapter": {"scheme": "ptuning"}}, "adapter-layout", "ptuning"),
        ("llama", {"pipeline": 2}, {"adapter": {"scheme": "ptuning"}}, "adapter-layout", "ptuning"),
        ("llama", {"pipeline": 2}, {"adapter": {"scheme": "lora", "weight_tying": True}}, "adapter-layout", "shared"),
        (RWKV, {"pipeline": 2}, {}, "pipeline-unsupported", "in evaluation"),
        ("llama", {"pipeline": 3}, {}, "pipeline-stages", "only 2 blocks"),
        ("llama", {"pipeline": 2}, {"sharding": {"pipeline_stages": [1, 2]}}, "pipeline-stages", "the model has 2"),
    ],
)
def test_check_refuses(model, parallel, sections, code, words, tmp_path):
    error = error_of(tmp_path, model, parallel, **sections)
    assert error.code == code and words in error.message


def probe_of_changed_llama(folder):
    config = (write_config(folder, CONFIGS["llama"]) / "config.json").read_text()
    files = ModelFiles(source=FolderSource(path=".", has_weights=False), config=config, quantization_config=None)
    return inspect_files(files, folder, trust_remote_code=False, traces=False).probe


def test_a_layer_that_reads_the_token_before_is_found(monkeypatch, tmp_path):
    """It packs exactly, since it knows where examples start."""
    plain = LlamaDecoderLayer.forward

    def shifting(self, hidden_states, position_ids, **options):
        earlier = hidden_states.roll(1, dims=1) * (position_ids > 0)[..., None]
        return plain(self, hidden_states + earlier, position_ids=position_ids, **options)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", shifting)
    probe = probe_of_changed_llama(tmp_path)
    assert probe.batching == "packed" and "mixes them outside attention" in probe.context.obstacle
    assert probe.pipeline.obstacle is None


@pytest.mark.parametrize("leak", ["the embeddings", "an earlier block's state"])
def test_a_block_that_needs_more_than_its_input_is_found(leak, monkeypatch, tmp_path):
    plain_model, plain_block = LlamaModel.forward, LlamaDecoderLayer.forward

    def model_forward(self, input_ids, **options):
        shared = {"first": self.embed_tokens(input_ids)} if leak == "the embeddings" else {}
        return plain_model(self, input_ids, shared=shared, **options)

    def block_forward(self, hidden_states, shared, **options):
        return plain_block(self, hidden_states + shared.setdefault("first", hidden_states), **options)

    monkeypatch.setattr(LlamaModel, "forward", model_forward)
    monkeypatch.setattr(LlamaDecoderLayer, "forward", block_forward)
    probe = probe_of_changed_llama(tmp_path)
    assert "needs more than the hidden states" in probe.pipeline.obstacle
    assert probe.context.obstacle is None
