model: {source: locks/qwen3-moe.lock.json, init: random}
cluster: {devices_per_node: 2, device: cpu}
parallel: {shard: 2, expert: 2}
precision: fp32
data: {path: data/rows.jsonl}
train:
  batch_size: 8
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
  router_loss: {coefficient: 0.05, batch_size: 4}
output: runs/expert-lock-router
