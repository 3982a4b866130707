# A wider and deeper reader on 40 million lines, with 256 lines on each of 8 GPUs.
extends: numbers
model: {channels: [64, 192, 256, 384], depth: 3}
optimizer: {lr: 0.02}
batch_size: 2048
epochs: 800
