# A wide residual network for small colour images, with 256 images on each of 8 GPUs.
extends: cifar10
model:
  convs:
    - {channels: 128, padding: 1}
    - {channels: 256, padding: 1, pool: true}
    - {channels: 256, padding: 1, residual: true}
    - {channels: 256, padding: 1, residual: true}
    - {channels: 512, padding: 1, pool: true}
    - {channels: 512, padding: 1, residual: true}
    - {channels: 512, padding: 1, residual: true}
    - {channels: 768, padding: 1, pool: true}
    - {channels: 768, padding: 1, residual: true}
  views: true
augment: {crop: 4, brightness: 0.15, contrast: 0.15, saturation: 0.15, mixup: 0.2}
label_smoothing: 0.1
batch_size: 2048
epochs: 150
