# A small modern convolutional network with augmentation, made to read real handwriting.
model:
  convs:
    - {channels: 16, kernel: 6, stride: 2}
    - {channels: 48, kernel: 3, pool: true}
    - {channels: 96, kernel: 3}
  hidden: [256]
  batch_norm: true
  normalize: true
augment:
  rotate: 10
  scale: 0.12
  shear: 0.15
  shift: 0.7
  elastic: 0.8
  thickness: 0.4
  flourish: 0.2
optimizer: {name: muon, lr: 0.12, momentum: 0.7, beta2: 0.99, adam_lr: 0.02}
schedule: {name: linear, warmup: 0.05}
label_smoothing: 0.1
batch_size: 500
epochs: 3
log_every: 10
