"""Preconditioned L-BFGS, for a smooth loss and an L2 penalty."""
