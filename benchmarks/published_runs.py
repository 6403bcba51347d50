"""Training runs whose speed other projects have published, each as the nearest spec. docs/search.md cites them."""

from dataclasses import dataclass, replace
from typing import Literal

from shardplan.compiler.devices import GPUS

TORCHTITAN, TRAINY, AUTOMODEL = "torchtitan", "Trainy", "NeMo AutoModel"
LLAMA_8B, LLAMA_70B = "Llama-3.1-8B", "Llama-3.1-70B"
H100, A100, H200, CAPPED_H100 = "h100-80gb", "a100-80gb", "h200-141gb", "H100 at 500 W"

# The publisher gives this card's power and its memory's bandwidth, but not its rate of arithmetic.
_CAPPED_RATE = 0.72
CARDS = {
    CAPPED_H100: replace(
        GPUS[H100],
        bf16_flops=_CAPPED_RATE * GPUS[H100].bf16_flops,
        attention_ceiling=_CAPPED_RATE * GPUS[H100].attention_ceiling,
        memory_bandwidth=2.4e12,
    )
}


@dataclass(frozen=True)
class Run:
    publisher: str
    model: str
    card: str
    parallel: dict[str, int]
    length: int
    examples: int
    """In one micro-batch."""
    tokens_per_second: int
    """For each GPU."""
    micro_batches: int = 1
    checkpointing: bool | Literal["selective"] = False
    compiled: bool = True
    """Also if the publisher's own kernels fuse the same operators."""
    precision: str = "bf16"
    lora: bool = False
    stages: tuple[int, ...] = ()
    """The number of blocks in each. torch's pipelines keep them gathered, and reduce gradients once a step."""
    sets: str = ""
    """The constant that was set from this run."""


_SELECTIVE = {"checkpointing": "selective"}
_EAGER = {"compiled": False}
_SELECTIVE_FP8 = {"checkpointing": "selective", "precision": "fp8"}
_WHOLE = {"checkpointing": True}
_WHOLE_FP8 = {"checkpointing": True, "precision": "fp8"}
_WHOLE_LORA = {"checkpointing": True, "lora": True}
_DEEPSEEK_MESH = {"pipeline": 4, "shard": 64, "expert": 64}

RUNS = (
    Run(AUTOMODEL, LLAMA_8B, H100, {}, 4096, 2, 12473, 16, lora=True, **_EAGER, sets="the matmuls' rate"),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"shard": 8}, 8192, 2, 6667, **_SELECTIVE, sets="this card's rate"),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"shard": 8}, 8192, 2, 5762, **_SELECTIVE, **_EAGER),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"shard": 8}, 8192, 2, 8532, **_SELECTIVE_FP8),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"shard": 128}, 8192, 2, 5605, **_SELECTIVE, **_EAGER),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"shard": 128}, 8192, 2, 6514, **_SELECTIVE),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"shard": 128}, 8192, 2, 8380, **_SELECTIVE_FP8),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"shard": 8}, 32768, 1, 3890, **_WHOLE_FP8),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"shard": 4, "context": 2}, 65536, 1, 2540, **_WHOLE_FP8),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"shard": 2, "context": 4}, 131072, 1, 1071, **_WHOLE_FP8),
    Run(TORCHTITAN, LLAMA_8B, CAPPED_H100, {"context": 8}, 262144, 1, 548, **_WHOLE_FP8),
    Run(TORCHTITAN, LLAMA_70B, CAPPED_H100, {"shard": 32, "tensor": 8}, 8192, 16, 597, **_WHOLE),
    Run(TORCHTITAN, LLAMA_70B, CAPPED_H100, {"shard": 32, "tensor": 8}, 8192, 16, 829, **_WHOLE_FP8),
    Run(TORCHTITAN, LLAMA_8B, A100, {"shard": 64}, 8192, 1, 2973, **_SELECTIVE, **_EAGER),
    Run(TORCHTITAN, LLAMA_70B, A100, {"shard": 64}, 8192, 1, 331, **_WHOLE, **_EAGER),
    Run(TRAINY, LLAMA_8B, H200, {"shard": 32}, 8192, 2, 10938, **_SELECTIVE_FP8),
    Run(TRAINY, LLAMA_8B, H200, {"shard": 64}, 8192, 2, 10753, **_SELECTIVE_FP8),
    Run(AUTOMODEL, LLAMA_70B, H100, {"shard": 4, "tensor": 2}, 4096, 2, 1092, 4, **_WHOLE_LORA),
    Run(AUTOMODEL, LLAMA_70B, H100, {"shard": 8, "tensor": 2}, 4096, 2, 985, 2, **_WHOLE_LORA),
    Run(AUTOMODEL, LLAMA_70B, H100, {"shard": 32, "context": 2}, 8192, 1, 867, 4, **_WHOLE),
    Run(AUTOMODEL, "Qwen3-30B-A3B", H100, {"shard": 8, "expert": 8}, 4096, 4, 12040, 16, **_WHOLE),
    Run(AUTOMODEL, "gpt-oss-20b", H100, {"shard": 8, "expert": 8}, 4096, 2, 13058, 16),
    Run(AUTOMODEL, "DeepSeek-V3", H100, _DEEPSEEK_MESH, 4096, 1, 1002, 8, **_WHOLE, stages=(2,) * 29 + (1,) * 3),
)
