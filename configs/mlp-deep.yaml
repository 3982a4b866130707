# 784-128-64-10 on normalised pixels, with Adam and a validation split.
extends: mlp
model: {hidden: [128, 64], normalize: true}
optimizer: {name: adam, lr: 0.001}
data: {validation: 0.1}
