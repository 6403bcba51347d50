"""Each engine's sharding rules and memory flags. `shardplan/serving/engines/` writes its arguments."""

from shardplan.compiler.serving.engines import sglang, trtllm, vllm

ENGINES = {engine.name: engine for engine in (vllm.ENGINE, sglang.ENGINE, trtllm.ENGINE)}
