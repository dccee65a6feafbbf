"""The optimization problem: the objective, its data, and its coordinate systems."""
