model: {source: models/llama, init: random}
cluster: {devices_per_node: 2, device: cpu}
parallel: {replicate: 2}
precision: fp32
adapter:
- {scheme: mlp_head, out_features: 3}
- {scheme: lora, rank: 4, alpha: 8}
data:
  path: data/classes.jsonl
  eval: {fraction: 0.2}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/replicate-head-classes
