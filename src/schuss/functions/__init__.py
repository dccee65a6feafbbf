"""`schuss.minimize`: the first-order optimizers and the training loop, on a user's own gradient function."""
