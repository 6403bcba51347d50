model: {source: models/llama, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter: {scheme: mlp_head}
data:
  path: data/scores.jsonl
  columns: {label: score}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/head-regression
