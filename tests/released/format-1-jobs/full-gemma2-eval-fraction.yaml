model: {source: models/gemma2, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
data:
  path: data/rows.jsonl
  eval: {fraction: 0.2}
train:
  batch_size: 5
  steps: 4
  optimizer:
    lr: 0.01
    betas: [0.8, 0.95]
    eps: 1.0e-06
    weight_decay: 0.1
  checkpoint_every: 2
  seed: 7
  eval_every: 2
  schedule: {name: cosine, warmup_ratio: 0.25}
  clip: {max_norm: 2.0, norm_type: 1}
output: runs/full-gemma2-eval-fraction
