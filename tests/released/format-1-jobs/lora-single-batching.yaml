model: {source: models/rescaled-llama, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter:
  scheme: lora
  rank: 4
  alpha: 8
  targets: [attention]
  layers: [1]
data: {path: data/rows.jsonl, max_length: 32}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/lora-single-batching
