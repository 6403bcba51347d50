# Expert parallelism on one node of H100s. `check` and `verify` need no GPU and download no weights.
model:
  source: ibm-granite/granite-3.1-1b-a400m-instruct
cluster: {nodes: 1, devices_per_node: 8, device: h100-80gb}
parallel: {shard: 8, expert: 4}
data: {path: calendar.jsonl}
train:
  batch_size: 32
  epochs: 3
  router_loss: {coefficient: 0.001}
output: runs/moe
