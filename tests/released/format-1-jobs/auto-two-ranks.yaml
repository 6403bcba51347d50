model: {source: models/gemma2, init: random}
cluster: {devices_per_node: 2, device: cpu}
parallel: auto
precision: bf16
data: {path: data/rows.jsonl, max_length: 24}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
  micro_batch_tokens: 24
output: runs/auto-two-ranks
