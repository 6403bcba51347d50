"""Configs written from published sizes, with only the keys that serving reads."""

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


def dense(layers, hidden, heads, kv_heads, width, vocabulary, **more):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
        **more,
    }


LLAMA_8B = dense(32, 4096, 32, 8, 14336, 128256)
LLAMA_70B = dense(80, 8192, 64, 8, 28672, 128256)
LLAMA_405B = dense(126, 16384, 128, 8, 53248, 128256)
QWEN2_7B = dense(28, 3584, 28, 4, 18944, 152064)
QWEN25_VL_72B_AWQ = dense(80, 8192, 64, 8, 29568, 152064) | AWQ
PHI3_MEDIUM = dense(40, 5120, 40, 10, 17920, 32064)
QWEN3_30B = dense(48, 2048, 32, 4, 6144, 151936, head_dim=128, num_experts=128, moe_intermediate_size=768)
QWEN3_235B = dense(94, 4096, 64, 4, 12288, 151936, head_dim=128, num_experts=128, moe_intermediate_size=1536)
MIXTRAL = dense(32, 4096, 32, 8, 14336, 32000, num_local_experts=8)
MINIMAX = dense(62, 3072, 48, 8, 1536, 200064, head_dim=128, num_local_experts=256) | FP8
GPT_OSS = dense(36, 2880, 64, 8, 2880, 201088, head_dim=64, num_local_experts=128, sliding_window=128) | {
    "layer_types": ["sliding_attention", "full_attention"] * 18,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}
LLAMA4_SCOUT = {
    "text_config": dense(48, 5120, 40, 8, 8192, 202048, head_dim=128, num_local_experts=16)
    | {"intermediate_size_mlp": 16384, "interleave_moe_layer_step": 1}
}

_DEEPSEEK_EXPERTS = {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK_V3 = dense(61, 7168, 128, 128, 18432, 129280, first_k_dense_replace=3) | _DEEPSEEK_EXPERTS | _LATENT | FP8
DEEPSEEK_V32 = DEEPSEEK_V3 | {"index_head_dim": 128, "index_n_heads": 64}
DEEPSEEK_V4 = dense(43, 4096, 64, 1, None, 129280, head_dim=512, sliding_window=128) | _DEEPSEEK_EXPERTS | FP8
DEEPSEEK_V4 |= {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "compress_ratios": [0] + [4, 128] * 21}
GLM5 = DEEPSEEK_V32 | dense(78, 6144, 64, 64, 12288, 154880, qk_nope_head_dim=192, v_head_dim=256, q_lora_rank=2048)
GLM47 = dense(92, 5120, 96, 8, 12288, 151552, head_dim=128, first_k_dense_replace=3) | _DEEPSEEK_EXPERTS
GLM47 |= {"n_routed_experts": 160, "moe_intermediate_size": 1536}

_MAMBA = {"mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4, "mlp_hidden_act": "relu2", "head_dim": 128}
NEMOTRON_NANO = dense(52, 2688, 32, 2, 1856, 131072, mamba_num_heads=64, ssm_state_size=128) | _MAMBA
NEMOTRON_NANO |= {
    "hybrid_override_pattern": "ME" * 23 + "*" * 6,
    "n_routed_experts": 128,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
NEMOTRON_H = dense(118, 8192, 64, 8, 32768, 131072, mamba_num_heads=256, ssm_state_size=256) | _MAMBA
NEMOTRON_H |= {"hybrid_override_pattern": "M-" * 54 + "*" * 10}
QWEN35 = dense(40, 2048, 16, 2, None, 248320, head_dim=256, num_experts=256, moe_intermediate_size=512) | {
    "shared_expert_intermediate_size": 512,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
LLAMA4_SCOUT_CHUNKED = {"text_config": LLAMA4_SCOUT["text_config"] | {"attention_chunk_size": 8192}}
MIMO = dense(48, 4096, 64, 4, 16384, 152576, head_dim=192, v_head_dim=128, sliding_window=128) | _DEEPSEEK_EXPERTS | FP8
MIMO |= {
    "swa_num_key_value_heads": 8,
    "hybrid_layer_pattern": [0, 1, 1, 1, 1] + [0, 1, 1, 1, 1, 1] * 7 + [0],
    "moe_layer_freq": [0] + [1] * 47,
    "n_shared_experts": None,
}
QWEN3_VL = {
    "text_config": dense(36, 4096, 32, 8, 12288, 151936),
    "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16},
}


def named(config, architecture):
    return config | {"architectures": [architecture]}
