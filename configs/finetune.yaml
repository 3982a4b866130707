# Adapt a trained model to your own images: add init_from=RUN data.source=DIRECTORY.
init_from: ???
data: {source: "???"}
augment: {rotate: 10, scale: 0.12, shear: 0.15, shift: 1.5, elastic: 2, thickness: 0.4}
optimizer: {name: muon, lr: 0.008, adam_lr: 0.001}
schedule: {name: linear, warmup: 0.1}
label_smoothing: 0.1
batch_size: 128
epochs: 60
