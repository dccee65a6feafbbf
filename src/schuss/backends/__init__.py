"""Sums over rows. An executor maps a query over block operators, on the CPU or a GPU, and reduces the results."""
