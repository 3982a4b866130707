# The deeper MLP with SGD, on the whole training set.
extends: mlp-deep
optimizer: {name: sgd, lr: 0.01}
data: {validation: 0}
