model: {source: models/qwen3-moe, init: random}
cluster: {nodes: 2, devices_per_node: 8, device: h100-80gb}
parallel: {replicate: 2, shard: 4, tensor: 2, expert: 4}
sharding:
  expert: {model.layers.0.mlp.experts: replicate}
train:
  router_loss: {}
