model: {source: models/large-llama, init: random}
cluster: {nodes: 2, devices_per_node: 4, device: l4-24gb, network_gbps: 100, host_memory_gib: 256}
data: {path: data/rows.jsonl, max_length: 16384}
train: {batch_size: 64, epochs: 3}
output: runs/gpu-auto
