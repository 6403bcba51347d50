# Teaches a small model to turn a request into a JSON calendar entry. It runs on a laptop's CPU.
model:
  source: HuggingFaceTB/SmolLM2-135M
cluster: {nodes: 1, devices_per_node: 2, device: cpu}
precision: fp32  # many CPUs only emulate bf16, which is much slower
adapter: {scheme: lora, rank: 16}
data: {path: calendar.jsonl, max_length: 256}
train:
  batch_size: 8
  steps: 150  # the JSON takes about 15 steps to learn, and the 24-hour clock the rest
  optimizer: {name: adamw, lr: 2.0e-3, betas: [0.9, 0.95]}
  schedule: {name: linear, warmup_steps: 5}
output: runs/lora
