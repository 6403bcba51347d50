model: {source: models/llama, init: random}
cluster: {devices_per_node: 2, device: cpu}
parallel: {tensor: 2}
precision: fp32
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {name: sgd, lr: 0.1, momentum: 0.5}
  checkpoint_every: 2
output: runs/tensor-full
