"""Tiny models whose layers are fused or latent, beside those of tests.jobs."""

from tests.jobs import CONFIGS

_SIZES = {key: value for key, value in CONFIGS["qwen3"].items() if key not in ("model_type", "head_dim")}
MODELS = CONFIGS | {
    "phi3": {**_SIZES, "model_type": "phi3", "original_max_position_embeddings": 64},
    "neox": {**_SIZES, "model_type": "gpt_neox"},
    "falcon": {
        **{key: value for key, value in _SIZES.items() if key != "num_key_value_heads"},
        "model_type": "falcon",
        "new_decoder_architecture": True,
        "num_kv_heads": 2,
    },
    "deepseek": {
        **_SIZES,
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
    },
    "llama4": {
        **_SIZES,
        "model_type": "llama4_text",
        "head_dim": 8,
        "num_local_experts": 4,
        "intermediate_size_mlp": 48,
    },
    # bitsandbytes' own layers want rows of whole blocks on a CPU.
    "wide_llama": {**CONFIGS["tied_llama"], "hidden_size": 64, "intermediate_size": 128},
}


def lora(**options):
    return {"scheme": "lora", "rank": 4, "alpha": 8} | options


def tied(strategy, **options):
    return lora(weight_tying=True, position_strategy=strategy, **options)


def bottleneck(**options):
    return {"scheme": "adapter", "rank": 4} | options


NEMO = lora(variant="nemo")
QLORA = lora(scheme="qlora")
IA3 = {"scheme": "ia3"}
PTUNING = {"scheme": "ptuning", "virtual_tokens": 3, "embedding_dim": 12, "bottleneck_dim": 20, "init_std": 0.3}
SELECTIVE = {"scheme": "selective", "targets": ["self_attn", "norms", "embedding"]}
HEAD = {"scheme": "mlp_head", "out_features": 3}
STRATEGIES = (None, "add", "biasadd", "concat", "mlpconcat")


def label_of(adapter):
    if isinstance(adapter, list):
        return "+".join(map(label_of, adapter))
    shown = {key: value for key, value in adapter.items() if isinstance(value, str | bool)}
    return "-".join(key if value is True else str(value) for key, value in shown.items())
