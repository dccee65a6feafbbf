"""Case definitions for the ``race`` and ``features`` benchmarks."""
