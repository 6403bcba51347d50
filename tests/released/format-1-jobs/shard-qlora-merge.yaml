model: {source: models/wide-llama, init: random}
cluster: {devices_per_node: 2, device: cpu}
parallel: {shard: 2}
precision: fp32
adapter:
  scheme: qlora
  rank: 4
  alpha: 8
  quantize: targets
  targets: [mlp]
  merge: true
data: {path: data/rows.jsonl}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
sharding:
  units: {model.layers.0: keep_full_weight}
  dims: {lm_head.weight: 1}
output: runs/shard-qlora-merge
