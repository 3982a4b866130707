# Read whole numbers as people write them: a CTC reader, on lines composed from MNIST.
model: {name: reader}
data: {source: mnist-numbers}
optimizer: {name: muon, lr: 0.03, momentum: 0.85, beta2: 0.99, adam_lr: 0.004}
schedule: {name: linear, warmup: 0.03}
batch_size: 80
epochs: 8
