"""Benchmarks of schuss against other libraries, its peers: ``python -m benchmarks --help``.

Each module here is a runnable benchmark, apart from `figures`, which regenerates the tutorial's figures. They share:

- `harness`: timing, peak memory, cached results, tables, subprocesses and the data sets.
- `cases`: the problems of the ``race`` and ``features`` benchmarks.
- `peers`: the other libraries' solvers, and the search for their fastest settings.
- `reference`: an independent objective and solver, and generated problems. The tests use these too.
"""
