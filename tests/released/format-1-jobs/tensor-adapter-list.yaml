model: {source: models/tied-llama, init: random}
cluster: {devices_per_node: 2, device: cpu}
parallel: {tensor: 2}
precision: fp32
adapter:
- {scheme: lora, rank: 4, alpha: 8}
- {scheme: ia3}
- {scheme: adapter, rank: 4}
- {scheme: ptuning, virtual_tokens: 3, embedding_dim: 12, bottleneck_dim: 20, init_std: 0.3}
data: {path: data/rows.jsonl, max_length: 32}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/tensor-adapter-list
