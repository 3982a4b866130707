# The same MLP with Adam, for ten epochs.
extends: mlp
optimizer: {name: adam, lr: 0.001}
epochs: 10
