# A pretrained ViT-B/16 on your photos, on a GPU, not run to the end: add data.source=DIRECTORY.
model: {name: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k, args: {drop_path_rate: 0.1}}
data: {source: "???", prepare: crop}
augment: {resized_crop: 0.3, flip: true, rand_augment: 9, erase: 0.25}
optimizer: {name: adamw, lr: 0.0002, weight_decay: 0.05, layer_decay: 0.75}
schedule: {name: cosine, warmup: 0.1, min_lr: 0.000001}
label_smoothing: 0.1
clip: 1
batch_size: 128
epochs: 20
