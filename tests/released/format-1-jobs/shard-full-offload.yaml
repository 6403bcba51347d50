model: {source: models/tied-llama, init: random}
cluster: {devices_per_node: 2, device: cpu}
parallel: {shard: 2}
precision: bf16
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01, weight_decay: 0.1}
  checkpoint_every: 2
  activation_checkpointing: true
sharding:
  cpu_offload: true
  ignore: [model.norm]
output: runs/shard-full-offload
