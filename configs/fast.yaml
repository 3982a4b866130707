# The shortest training to 99% accuracy: a third of an epoch of a tiny network.
model:
  convs:
    - {channels: 32, kernel: 5, stride: 2, pool: true}
    - {channels: 32, kernel: 3}
  hidden: [256]
  batch_norm: true
  normalize: true
augment: {rotate: 6, scale: 0.06, shift: 0.6}
optimizer: {name: muon, lr: 0.22, momentum: 0.65, beta2: 0.9, adam_lr: 0.02}
schedule: {name: linear, warmup: 0.03}
label_smoothing: 0.2
batch_size: 256
epochs: 0.35
log_every: 10
