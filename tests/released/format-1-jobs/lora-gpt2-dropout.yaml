model: {source: models/gpt2, init: random}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter: {scheme: lora, rank: 4, alpha: 8, dropout: 0.2, init_a: gaussian}
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
  activation_checkpointing: true
output: runs/lora-gpt2-dropout
