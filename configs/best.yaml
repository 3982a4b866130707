# The highest MNIST accuracy, with test-time augmentation: minutes on two cores with bf16.
extends: default
model:
  convs:
    - {channels: 48, kernel: 6, stride: 2}
    - {channels: 64, kernel: 3}
    - {channels: 96, kernel: 3, pool: true}
    - {channels: 192, kernel: 3}
  activation: gelu
  views: true
augment: {rotate: 12, shift: 1, elastic: 1.8, flourish: 0}
optimizer: {lr: 0.05}
batch_size: 1000
epochs: 22
