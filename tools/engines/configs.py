"""Configs with drawn sizes, in the families and formats whose sharding rules differ."""

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path

Config = dict[str, object]

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def _dense(draw: random.Random, architecture: str, model_type: str) -> Config:
    kv_heads, head_size = draw.choice([1, 2, 3, 4, 6, 8, 10]), draw.choice([64, 128, 128])
    heads = kv_heads * draw.choice([2, 4, 6, 8])
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": draw.choice([6, 7, 8]),
        "hidden_size": heads * head_size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "intermediate_size": 128 * draw.choice([24, 30, 32, 43, 48, 96]),
        "vocab_size": draw.choice([32000, 32064, 49152, 50257, 128256]),
        "max_position_embeddings": 65536,
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "pad_token_id": None,
        "dtype": "bfloat16",
    }


def _experts(draw: random.Random, count_key: str) -> Config:
    width = 128 * draw.choice([4, 6, 11, 12])
    return {count_key: draw.choice([8, 12, 16, 60, 64]), "num_experts_per_tok": 2, "moe_intermediate_size": width}


def _llama(draw: random.Random) -> Config:
    return _dense(draw, "LlamaForCausalLM", "llama") | {"tie_word_embeddings": draw.random() < 0.5}


def _windowed(draw: random.Random) -> Config:
    return _dense(draw, "MistralForCausalLM", "mistral") | {"sliding_window": draw.choice([1024, 4096])}


def _mixtral(draw: random.Random) -> Config:
    experts = {"num_local_experts": draw.choice([4, 8, 12]), "num_experts_per_tok": 2}
    return _dense(draw, "MixtralForCausalLM", "mixtral") | experts


def _qwen3_moe(draw: random.Random) -> Config:
    layers = {"decoder_sparse_step": 1, "mlp_only_layers": draw.choice([[], [0]]), "norm_topk_prob": True}
    return _dense(draw, "Qwen3MoeForCausalLM", "qwen3_moe") | _experts(draw, "num_experts") | layers


def _deepseek(draw: random.Random) -> Config:
    config = _dense(draw, "DeepseekV3ForCausalLM", "deepseek_v3") | _experts(draw, "n_routed_experts")
    heads = draw.choice([16, 24, 32, 64])
    del config["head_dim"]
    return config | {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "hidden_size": 128 * heads,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_shared_experts": draw.choice([1, 2]),
        "first_k_dense_replace": draw.choice([1, 2]),
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    }


def _mamba_hybrid(draw: random.Random) -> Config:
    config = _dense(draw, "NemotronHForCausalLM", "nemotron_h")
    config |= {
        "hybrid_override_pattern": "M-M*-M-M*-M-",
        "num_hidden_layers": 12,
        "mlp_hidden_act": "relu2",
        "mamba_num_heads": draw.choice([48, 64, 128]),
        "mamba_head_dim": 64,
        "n_groups": draw.choice([1, 4, 8]),
        "ssm_state_size": 128,
        "conv_kernel": 4,
    }
    return config | {"mamba_n_groups": config["n_groups"]}  # SGLang reads only this spelling


_FAMILIES: tuple[Callable[[random.Random], Config], ...] = (
    _llama,
    _qwen3_moe,
    _deepseek,
    _mixtral,
    _windowed,
    _mamba_hybrid,
)


def written(folder: Path, config: Config) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def generated_models(parent: Path, count: int, seed: int) -> Iterator[Path]:
    """The families take turns, and every other round is in block FP8."""
    for index in range(count):
        rounds, family = divmod(index, len(_FAMILIES))
        config = _FAMILIES[family](random.Random(f"{seed} {index}"))
        if rounds % 2 and "hybrid_override_pattern" not in config:
            config["quantization_config"] = _FP8
        yield written(parent / f"{config['model_type']}-{seed}-{index}", config)


def regular_models(parent: Path) -> Iterator[Path]:
    """A dense model and one with experts, whose sizes divide by every power of two up to 32."""
    sizes = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "hidden_size": 4096}
    sizes |= {"intermediate_size": 8192, "vocab_size": 32000}
    yield written(parent / "dense", _llama(random.Random(0)) | sizes)
    yield written(parent / "experts", _qwen3_moe(random.Random(0)) | sizes | {"num_experts": 64})
