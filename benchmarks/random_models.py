"""Models with random weights: `python -m benchmarks.random_models FOLDER` makes them for the config in that folder."""

import sys
from pathlib import Path

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}


def _llama(layers: int, width: int, mlp_width: int, heads: int, kv_heads: int, **others: object) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp_width}
    return _LLAMA | sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | others


# The sizes of Llama 3.2 1B and Llama 3.1 8B.
SHAPES = {
    "1B": _llama(16, 2048, 8192, 32, 8, tie_word_embeddings=True),
    "8B": _llama(32, 4096, 14336, 32, 8, tie_word_embeddings=False),
    "tiny": _llama(3, 64, 128, 4, 2, tie_word_embeddings=False, vocab_size=512),
}
_POOL_SIZE = 2**22


def write_random_model(source: str, folder: Path, **changes: int) -> str:
    """Matrices are pieces of one pool of random numbers, since drawing billions takes minutes."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(source, **changes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False).tie_weights()
    torch.manual_seed(0)
    pool = torch.randn(2 * _POOL_SIZE).mul_(0.02).bfloat16()
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
            continue
        for piece in weight.view(-1).split(_POOL_SIZE):
            piece.copy_(pool.narrow(0, torch.randint(_POOL_SIZE, ()).item(), len(piece)))
    model.save_pretrained(folder, max_shard_size="2GB")
    return str(folder)


if __name__ == "__main__":
    write_random_model(sys.argv[1], Path(sys.argv[1]))
