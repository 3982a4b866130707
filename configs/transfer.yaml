# A pretrained network on any directory of images: add data.source=DIRECTORY.
model: {name: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k}
data: {source: "???", prepare: crop}
augment: {resized_crop: 0.6}
optimizer: {name: adamw, lr: 0.001, weight_decay: 0.05, layer_decay: 0.65}
schedule: {name: cosine, warmup: 0.1}
clip: 1
batch_size: 16
epochs: 3
log_every: 10
