"""Blocks of encoded rows, and their storage in memory, on disk or on a GPU."""
