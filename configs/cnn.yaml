# The tutorial CNN: two padded 3x3 convolutions with pooling, then 3136-128-10.
extends: mlp-deep-sgd
model:
  convs:
    - {channels: 32, kernel: 3, padding: 1, pool: true}
    - {channels: 64, kernel: 3, padding: 1, pool: true}
  hidden: [128]
