"""A peer's model: transformers and peft, with the fastest attention here, compiled if the peer is."""

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import AttentionInterface, AutoModelForCausalLM, BitsAndBytesConfig, DistributedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from benchmarks.peers import TORCH_VARLEN, Peer, packed_attention
from benchmarks.work import LORA_RANK, Work
from shardplan.training.kernels.attention_formula import AttentionTerms
from shardplan.training.kernels.varlen_attention import Bounds, varlen_attention


def torch_varlen(module, query, key, value, attention_mask, cu_seq_lens_q, max_length_q, **options):
    """The FlashAttention 2 inside torch, which transformers cannot call. It stands in for the flash-attn package."""
    bounds = Bounds(cu_seq_lens_q, query.new_empty(max_length_q, 0))
    terms = AttentionTerms.of(query, options)
    if terms.soft_cap or terms.sinks is not None or terms.dropout:
        raise ValueError("this model's attention needs the flash-attn package")
    return varlen_attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), bounds, terms), None


def _loading_options(peer: Peer, work: Work) -> dict:
    is_mixed = work.precision == "bf16"
    # As in shardplan's bf16: trained weights in fp32, frozen ones in bf16.
    options = {"dtype": torch.bfloat16 if is_mixed and (work.lora_targets or peer.bf16_weights) else torch.float32}
    if peer.batching == "padding-free":
        options["attn_implementation"] = packed_attention(work.device_type, work.precision)
    if peer.base_bits:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        options["quantization_config"] = BitsAndBytesConfig(
            **{f"load_in_{peer.base_bits}bit": True}, **nf4, bnb_4bit_compute_dtype=options["dtype"]
        )
    degrees = {"fsdp": ["fsdp_size"], "tensor": ["tp_size"], "expert": ["fsdp_size", "ep_size"]}
    if peer.layout in degrees:
        sizes = dict.fromkeys(degrees[peer.layout], work.ranks)
        options["distributed_config"] = DistributedConfig(
            **sizes, fsdp_mixed_precision=is_mixed and "fsdp_size" in sizes
        )
    return options


def load_model(peer: Peer, work: Work) -> torch.nn.Module:
    AttentionInterface.register(TORCH_VARLEN, torch_varlen)
    model = base = AutoModelForCausalLM.from_pretrained(work.model, **_loading_options(peer, work))
    base.config.use_cache = False
    if work.lora_targets:
        targets = "all-linear" if list(work.lora_targets) == ["all"] else work.lora_targets
        config = LoraConfig(r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=targets, task_type="CAUSAL_LM")
        model = get_peft_model(base, config)
    for module in base.modules():
        if isinstance(module, BaseTunerLayer):
            # peft would copy each input to fp32, only for autocast to copy it back.
            module.cast_input_dtype_enabled = False
        if isinstance(module, GradientCheckpointingLayer) and peer.compiled == "blocks":
            module.forward = torch.compile(module.forward, dynamic=True)
    if peer.compiled == "blocks":
        base.loss_function = torch.compile(base.loss_function, dynamic=True)
    return model
