model: {source: lock.json, init: random}
cluster: {device: cpu}
adapter: {scheme: lora, rank: 4, targets: [q_proj]}
data: {path: rows.jsonl}
train: {batch_size: 2, steps: 1}
output: out
