"""How to write a mapping into each engine's arguments. `compiler/serving/engines/` has its rules."""

from shardplan.serving.engines import sglang, trtllm, vllm

WRITERS = {"vllm": vllm.WRITER, "sglang": sglang.WRITER, "trtllm": trtllm.WRITER}
