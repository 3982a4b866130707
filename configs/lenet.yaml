# LeNet: two 5x5 convolutions with pooling, then 256-120-84-10.
extends: mlp
model:
  convs:
    - {channels: 6, kernel: 5, pool: true}
    - {channels: 16, kernel: 5, pool: true}
  hidden: [120, 84]
