"""Small jobs whose peaks lie in different places."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from shardplan import Spec

_BASE = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_WIDE = {"hidden_size": 512, "intermediate_size": 1408, "head_dim": 128, "num_hidden_layers": 4}
_WORDY = {"vocab_size": 32000, "num_hidden_layers": 2}
_MOE = {"num_experts_per_tok": 2, "num_local_experts": 8, "num_experts": 8, "moe_intermediate_size": 96}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 32, "mamba_n_groups": 1}
_DELTA = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MODELS = {
    "mistral": {**_BASE, "model_type": "mistral", "sliding_window": 400},
    "wide olmo2": {**_BASE, **_WIDE, "model_type": "olmo2"},
    "qwen2": {**_BASE, "model_type": "qwen2"},
    "wide qwen2": {**_BASE, **_WIDE, "model_type": "qwen2"},
    "wordy qwen2": {**_BASE, **_WORDY, "model_type": "qwen2"},
    "wordy tied gemma": {**_BASE, **_WORDY, "model_type": "gemma", "tie_word_embeddings": True},
    "gemma2": {**_BASE, "model_type": "gemma2", "sliding_window": 128},
    "phi3": {**_BASE, "model_type": "phi3"},
    "gpt2": {"model_type": "gpt2", "vocab_size": 3000, "n_embd": 128, "n_layer": 6, "n_head": 4},
    # Its positions are absolute, so it is padded.
    "bart": {"model_type": "bart", "vocab_size": 1000, "d_model": 128, "decoder_ffn_dim": 352, "decoder_layers": 6}
    | {"decoder_attention_heads": 4, "encoder_layers": 6},
    "olmoe": {**_BASE, **_MOE, "model_type": "olmoe"},
    "granitemoe": {**_BASE, **_MOE, "model_type": "granitemoe", "intermediate_size": 160},
    "qwen2_moe": {**_BASE, **_MOE, "model_type": "qwen2_moe", "shared_expert_intermediate_size": 256},
    "bamba": {**_BASE, **_MAMBA, "model_type": "bamba", "attn_layer_indices": [2], "num_hidden_layers": 4},
    "lfm2": {**_BASE, "model_type": "lfm2", "full_attn_idxs": [2, 4]},
    "qwen3_next": {
        **_BASE,
        **_MOE,
        **_DELTA,
        "model_type": "qwen3_next",
        "num_hidden_layers": 4,
        "shared_expert_intermediate_size": 96,
    },
}


@dataclass(frozen=True)
class Case:
    config: dict
    parallel: dict
    length: int
    batch: int
    sections: dict = field(default_factory=dict)

    @property
    def ranks(self) -> int:
        return math.prod(degree for axis, degree in self.parallel.items() if axis != "expert")

    def write(self, folder: Path) -> Spec:
        (folder / "config.json").write_text(json.dumps(self.config))
        train = {"batch_size": self.batch, "activation_checkpointing": False} | self.sections.get("train", {})
        if train.pop("in_tokens", False):
            train["batch_tokens"] = train.pop("batch_size") * self.length
        job = {
            "model": {"source": ".", "init": "random"},
            "cluster": {"devices_per_node": self.ranks, "device": "cpu"},
            "parallel": self.parallel,
            "data": {"path": "unused", "max_length": self.length},
        }
        return Spec.model_validate(job | self.sections | {"train": train})


_OPTIONS = {
    "lora": {"adapter": {"scheme": "lora"}},
    "lora on q and v": {"adapter": {"scheme": "lora", "targets": ["q_proj", "v_proj"], "dropout": 0.05}},
    "qlora": {"adapter": {"scheme": "qlora"}},
    "fp32": {"precision": "fp32"},
    "checkpointed": {"train": {"activation_checkpointing": True}},
    "selective": {"train": {"activation_checkpointing": "selective"}},
    "offloaded": {"train": {"activation_offload": True}},
    "accumulated": {"train": {"micro_batch_tokens": 1}},
    "in tokens": {"train": {"in_tokens": True}},
    "sgd": {"train": {"optimizer": {"name": "sgd"}}},
    "kept": {"sharding": {"keep_gathered": True}},
    "1f1b": {"sharding": {"pipeline_schedule": "1f1b"}},
    "interleaved": {"sharding": {"pipeline_schedule": "interleaved"}},
    "deferred": {"sharding": {"defer_reduction": True}, "train": {"micro_batch_tokens": 1}},
}


def case(model: str, parallel: dict, length: int, batch: int, *options: str, **config: int) -> tuple[str, Case]:
    sections: dict = {}
    for section, value in (item for option in options for item in _OPTIONS[option].items()):
        sections[section] = sections.get(section, {}) | value if isinstance(value, dict) else value
    layout = " x ".join(f"{axis} {degree}" for axis, degree in parallel.items()) or "one process"
    name = ", ".join([model, layout, f"{batch} x {length}", *options])
    return name, Case(MODELS[model] | config, parallel, length, batch, sections)


SHARD, REPLICATE, TENSOR, EXPERT = {"shard": 2}, {"replicate": 2}, {"tensor": 2}, {"shard": 2, "expert": 2}
CONTEXT, PIPELINE = {"context": 2}, {"pipeline": 2}
CASES = dict(
    [
        case("mistral", {}, 1024, 1),
        case("gpt2", {}, 256, 4, "fp32"),
        case("gemma2", {}, 512, 2, "checkpointed"),
        case("wide qwen2", {}, 128, 2, "qlora"),
        case("wordy qwen2", {}, 512, 3, "lora"),
        case("qwen2_moe", {}, 256, 4, "lora"),
        case("bamba", {}, 256, 1),
        case("bart", {}, 448, 2, "sgd"),
        case("qwen3_next", {}, 256, 1, "lora"),
        case("wide olmo2", SHARD, 64, 2),
        case("wide olmo2", REPLICATE, 64, 4, "accumulated"),
        case("wide qwen2", SHARD, 64, 6, "deferred"),
        case("wide qwen2", SHARD, 256, 2, "qlora", "checkpointed"),
        case("wide qwen2", TENSOR, 128, 1, "fp32", "sgd"),
        case("qwen2", SHARD, 512, 4, "lora", "kept"),
        case("qwen2", TENSOR, 512, 2, "lora on q and v"),
        case("phi3", REPLICATE, 512, 4, "qlora"),
        case("wordy tied gemma", SHARD, 128, 2),
        case("wordy tied gemma", TENSOR, 512, 2, "checkpointed"),
        case("olmoe", SHARD, 256, 4, "checkpointed"),
        case("granitemoe", EXPERT, 256, 4),
        case("granitemoe", EXPERT, 256, 4, "lora"),
        case("olmoe", EXPERT, 384, 2, "qlora"),
        case("qwen2_moe", EXPERT, 128, 8, "accumulated"),
        case("wide qwen2", SHARD, 96, 2, "fp32"),
        case("lfm2", SHARD, 512, 2, "lora"),
        case("bamba", SHARD, 256, 2, "checkpointed"),
        case("wide olmo2", REPLICATE | SHARD, 32, 8, "accumulated"),
        case("qwen2", SHARD | TENSOR, 512, 2),
        case("wordy qwen2", REPLICATE | TENSOR, 128, 4, "accumulated"),
        case("qwen2_moe", {"shard": 4, "expert": 2}, 256, 4, "fp32"),
        case("qwen2_moe", {"shard": 2, "tensor": 2, "expert": 4}, 256, 2, "checkpointed"),
    ]
)
# Written after the estimate was finished. Change it to suit one of these, and that case belongs above.
CASES |= {
    f"held out: {name}": each
    for name, each in (
        case("phi3", {}, 768, 2),
        case("mistral", {}, 384, 3, "qlora", "checkpointed"),
        case("wordy tied gemma", {}, 640, 2, "lora on q and v"),
        case("granitemoe", {}, 320, 3, "fp32"),
        case("lfm2", {}, 448, 2, "sgd"),
        case("wide olmo2", {}, 48, 3, "accumulated"),
        case("gpt2", SHARD, 384, 4, "lora"),
        case("gemma2", SHARD, 384, 2),
        case("wide olmo2", SHARD, 160, 4, "qlora"),
        case("wide qwen2", REPLICATE, 96, 2, "sgd"),
        case("wordy qwen2", SHARD, 320, 4, "checkpointed"),
        case("wordy qwen2", REPLICATE, 448, 2, "qlora"),
        case("mistral", TENSOR, 640, 2, "fp32"),
        case("phi3", SHARD, 320, 6, "deferred"),
        case("olmoe", EXPERT, 320, 4, "checkpointed"),
        case("qwen2_moe", EXPERT, 320, 2, "lora"),
        case("granitemoe", REPLICATE, 192, 4, "qlora"),
        case("bamba", REPLICATE, 192, 2, "lora"),
        case("lfm2", SHARD, 320, 4, "fp32", "kept"),
        case("mistral", SHARD | TENSOR, 384, 4, "lora"),
        case("granitemoe", REPLICATE | EXPERT, 192, 8),
        case("bart", SHARD, 64, 6, "fp32"),
        case("phi3", {}, 576, 2, "selective"),
        case("lfm2", {}, 512, 2, "fp32", "selective"),
        case("gpt2", {}, 320, 3, "lora", "selective"),
        case("wide qwen2", {}, 448, 2, "fp32", "offloaded"),
        case("gemma2", SHARD, 448, 2, "qlora", "selective"),
        case("mistral", TENSOR, 384, 3, "selective"),
        case("qwen2_moe", EXPERT, 384, 4, "selective"),
        case("wide olmo2", SHARD, 512, 2, "lora", "selective", "offloaded"),
        case("qwen2", CONTEXT, 1024, 1, "fp32"),
        case("mistral", CONTEXT, 768, 2, "lora", "checkpointed"),
        case("granitemoe", {"context": 4, "expert": 2}, 640, 2, "fp32"),
        case("wide olmo2", PIPELINE, 192, 4, "fp32", "1f1b"),
        case("wordy tied gemma", PIPELINE, 320, 4, "accumulated"),
        case("phi3", PIPELINE, 384, 6, "lora", "accumulated", "interleaved"),
        case("qwen2_moe", PIPELINE | EXPERT, 256, 8, "fp32", "accumulated"),
        case("qwen2", PIPELINE | CONTEXT, 640, 4, "checkpointed", "accumulated"),
    )
}
RESIDENT_CASES = {
    f"{name}, resident": each
    for name, each in (
        case("wide qwen2", {}, 128, 1, "fp32", num_hidden_layers=32),
        case("wide qwen2", {}, 2048, 1, "lora", num_hidden_layers=24),
        case("wide olmo2", SHARD, 512, 2, num_hidden_layers=36),
    )
}
