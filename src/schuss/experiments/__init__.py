"""Experiments that show how the optimizers behave. They call the training code, and only record what it does."""
