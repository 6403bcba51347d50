model: {source: models/gpt2, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter: {scheme: adapter, rank: 4, norm_position: post, dropout: 0.1, weight_tying: true, position_strategy: concat}
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/adapter-tied-concat
