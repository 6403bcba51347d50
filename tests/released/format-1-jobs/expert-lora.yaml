model: {source: models/gpt-oss, init: random}
cluster: {devices_per_node: 2, device: cpu}
parallel: {shard: 2, expert: 2}
precision: bf16
adapter: {scheme: lora, rank: 4, alpha: 8}
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/expert-lora
