# Small colour images from scratch: CIFAR-10, or your own with data.source=DIRECTORY.
model:
  convs:
    - {channels: 32, kernel: 4, stride: 2, padding: 1}
    - {channels: 64, padding: 1}
    - {channels: 128, padding: 1, pool: true}
    - {channels: 192, padding: 1, pool: true}
    - {channels: 192, padding: 1}
  global_pool: max
  hidden: []
  activation: gelu
  batch_norm: true
  normalize: true
  mirror: true
data: {source: cifar10, size: 32, validation: 0.02}
augment: {flip: true, crop: 2}
optimizer: {name: muon, lr: 0.12, momentum: 0.7, beta2: 0.99, adam_lr: 0.02}
schedule: {name: linear, warmup: 0.03}
label_smoothing: 0.2
batch_size: 500
epochs: 11
log_every: 10
