# ResNet-18 from scratch with a large batch: 512 images on each of 8 GPUs.
model: {name: resnet18, weights: none, size: 64}
augment: {rotate: 12, scale: 0.12, shear: 0.15, shift: 1.5, elastic: 1.5, thickness: 0.4}
optimizer: {name: muon, lr: 0.1, momentum: 0.7, beta2: 0.99, adam_lr: 0.01}
schedule: {name: linear, warmup: 0.05}
label_smoothing: 0.1
batch_size: 4096
epochs: 40
log_every: 10
