model: {source: models/tied-llama, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter: {scheme: lora, rank: 4, alpha: 8, weight_tying: true, position_strategy: mlpconcat}
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/lora-tied-mlpconcat
