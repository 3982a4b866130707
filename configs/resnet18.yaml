# Transfer learning: ImageNet's ResNet-18, first the new head alone and then all layers.
model: {name: resnet18, weights: timm/resnet18.tv_in1k, size: 64}
data: {limit: 12000}
optimizer: {name: sgd, lr: 0.05, momentum: 0.9}
batch_size: 64
epochs: 3
stages:
  - {epochs: 2, freeze: [body]}
  - {lr_scale: 0.1}
