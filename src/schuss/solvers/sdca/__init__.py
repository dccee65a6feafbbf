"""Stochastic dual coordinate ascent (SDCA), and proximal-point SDCA for non-smooth losses."""
