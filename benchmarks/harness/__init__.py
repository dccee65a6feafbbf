"""Measurement, caching, reporting and data loading for the benchmarks."""
