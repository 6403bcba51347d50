model: {source: model, init: random}
cluster: {device: cpu}
precision: fp32
data: {path: same.jsonl, max_length: 64}
train: {batch_size: 2, steps: 4, optimizer: {name: sgd, lr: 0.1}}
output: runs/same
