model: {source: models/large-llama, init: random}
cluster: {nodes: 4, devices_per_node: 8, device: a100-40gb}
parallel: {replicate: 2, shard: 8, tensor: 2}
sharding:
  keep_gathered: true
  defer_reduction: true
  tensor: {lm_head: replicate}
adapter: {scheme: lora, rank: 16, alpha: 8}
data: {path: data/rows.jsonl, max_length: 8192}
train: {batch_size: 256, steps: 1000, compile: true, tensorboard: true, keep_checkpoints: 3}
output: runs/gpu-hybrid-tensor
