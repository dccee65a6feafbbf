"""Proximal Newton with coordinate descent on a working set, for an L1 penalty on many coefficients."""
