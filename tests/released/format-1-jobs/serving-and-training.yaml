model: {source: models/large-llama, init: random}
cluster: {nodes: 1, devices_per_node: 8, device: h100-80gb}
adapter: {scheme: lora, rank: 4, alpha: 8}
data: {path: data/rows.jsonl, max_length: 2048}
serving: {engine: vllm, prefill: TP=2, context: 4096, concurrency: 8}
output: runs/serving-and-training
