model: {source: models/mixtral, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter: {scheme: lora, rank: 4, alpha: 8, merge: true}
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
  router_loss: {coefficient: 0.1}
output: runs/lora-experts-merge
