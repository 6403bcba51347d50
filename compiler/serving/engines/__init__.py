"""The engines. A new one is a file here, and an entry in `ENGINES`."""

from shardplan.compiler.serving.engines import sglang, trtllm, vllm

ENGINES = {engine.name: engine for engine in (vllm.ENGINE, sglang.ENGINE, trtllm.ENGINE)}
