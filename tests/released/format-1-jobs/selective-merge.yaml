model: {source: models/tied-llama, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter:
  scheme: selective
  targets: [self_attn, norms, embedding]
  merge: true
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/selective-merge
