model: {source: models/wide-llama, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: bf16
adapter: {scheme: qlora, rank: 4, alpha: 8}
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/qlora
