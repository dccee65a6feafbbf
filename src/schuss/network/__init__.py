"""The multilayer perceptron, ``model="mlp"``.

`inputs` maps encoded features to the network's inputs, `architecture` lays out its parameters, and `result` scores new
rows with NumPy alone. `fit` runs the training loop on a `problem`, whose passes are those of `kernels`.
"""
