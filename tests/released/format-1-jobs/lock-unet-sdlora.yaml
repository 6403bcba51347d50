model: {source: locks/unet.lock.json}
cluster: {devices_per_node: 1, device: cpu}
precision: fp32
adapter: {scheme: sdlora, rank: 2, network_alpha: 6}
data: {path: data/images, resolution: 16}
train:
  batch_size: 5
  steps: 4
  optimizer: {lr: 0.01}
  checkpoint_every: 2
output: runs/lock-unet-sdlora
