model: {source: models/tied-llama, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
data: {path: data/rows.jsonl, shuffle: false, max_length: 12}
train:
  batch_size: 10
  optimizer: {name: sgd, lr: 0.1, momentum: 0.9, weight_decay: 0.1}
  checkpoint_every: 2
  epochs: 2
  schedule: {name: linear, warmup_steps: 1}
  clip: {max_norm: 0.05, norm_type: inf}
output: runs/full-sgd-epochs
