model: {source: models/phi3, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: bf16
adapter: {scheme: lora, rank: 4, alpha: 8}
data: {path: data/rows.jsonl, max_length: 24}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
  micro_batch_tokens: 24
output: runs/lora-phi3-fused
