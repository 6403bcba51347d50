model: {source: models/gpt-oss, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: bf16
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
  router_loss: {}
output: runs/full-gpt-oss-router
