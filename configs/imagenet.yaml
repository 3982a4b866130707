# ResNet-50 from scratch by timm's A3 recipe, not run to the end: add data.source=IMAGENET.
# Wightman, Touvron and Jégou (2021) report 78.1%. Their batch is 512 images on each of 4 GPUs.
model: {name: timm/resnet50.a3_in1k, weights: none}
data: {source: "???", prepare: crop, size: 224, train_size: 160, crop_pct: 0.95}
augment: {resized_crop: 0.08, flip: true, rand_augment: 6, mixup: 0.1, cutmix: 1}
loss: {name: bce, target_threshold: 0.2}
optimizer: {name: "timm.optim:create_optimizer_v2", lr: 0.008, args: {opt: lamb, weight_decay: 0.02}}
schedule: {name: cosine, warmup: 0.05, min_lr: 0.000001}
batch_size: 2048
epochs: 100
