# Teaches a small model to turn a request into a JSON calendar entry. It runs on a laptop's CPU.
model:
  source: HuggingFaceTB/SmolLM2-135M
cluster: {nodes: 1, devices_per_node: 2, device: cpu}
adapter: {scheme: lora, rank: 16}
data: {path: calendar.jsonl, max_length: 256}
train:
  batch_size: 8
  steps: 20
  optimizer: {name: adamw, lr: 1.0e-3}
output: runs/lora
