model: {source: models/phi3, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter: {scheme: ia3, merge: true}
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/ia3-merge
