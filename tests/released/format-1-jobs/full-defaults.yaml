model: {source: models/llama, init: random}
cluster: {devices_per_node: 1, device: cpu}
data: {path: data/rows.jsonl}
train: {batch_size: 6, checkpoint_every: 2}
output: runs/full-defaults
