# The reader that ships as builtin:numbers: dates, amounts and cells of forms, composed from MNIST.
extends: numbers
data: {source: mnist-forms}
epochs: 5
