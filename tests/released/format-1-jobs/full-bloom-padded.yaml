model: {source: models/bloom, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
data:
  path: data/renamed.jsonl
  columns: {input_ids: ids, labels: targets}
  eval: {path: data/renamed-eval.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01, weight_decay: 0.1}
  checkpoint_every: 2
  clip: {max_norm: 0}
output: runs/full-bloom-padded
