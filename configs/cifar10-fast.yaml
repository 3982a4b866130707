# CIFAR-10 in seconds on one GPU. The network follows Keller Jordan's airbench.
extends: cifar10
model:
  convs:
    - {channels: 24, kernel: 2, init: whitening}
    - {channels: 64, padding: 1, pool: true, init: identity}
    - {channels: 64, padding: 1, init: identity}
    - {channels: 256, padding: 1, pool: true, init: identity}
    - {channels: 256, padding: 1, init: identity}
    - {channels: 256, padding: 1, pool: true, init: identity}
    - {channels: 256, padding: 1, init: identity}
optimizer: {lr: 0.2, momentum: 0.6, adam_lr: 0.02}
batch_size: 1000
epochs: 8
