model: {source: models/llama, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter:
  scheme: lora
  rank: 4
  alpha: 8
  targets: [lm_head, 're:.*v_proj']
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {name: sgd, lr: 0.1}
  checkpoint_every: 2
output: runs/lora-head-logits
