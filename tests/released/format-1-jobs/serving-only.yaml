model: {source: models/qwen3-moe}
cluster: {nodes: 1, devices_per_node: 8, device: h200-141gb}
serving: {engine: sglang, prefill: TEP=2, decode: DEP=4, context: 64, cache_dtype: fp8}
