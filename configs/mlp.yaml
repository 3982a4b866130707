# The first tutorial: 784-128-10 with ReLU, and SGD with momentum.
model: {hidden: [128]}
optimizer: {name: sgd, lr: 0.05, momentum: 0.9}
batch_size: 64
epochs: 5
