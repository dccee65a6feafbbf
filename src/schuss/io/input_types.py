"""Predicates on the type of a user's input. They import neither Arrow nor any data frame library."""

import os


def is_files(data: object) -> bool:
    """Return whether ``data`` is a path, or a non-empty list or tuple of paths."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def is_arrow_stream(data: object) -> bool:
    """Return whether ``data`` exports Arrow record batches. A single column exports a stream too, and is excluded."""
    data_type = type(data)
    if not hasattr(data_type, "__arrow_c_stream__"):
        return False
    return not (hasattr(data_type, "dtype") or hasattr(data_type, "num_chunks"))


def is_arrow_dataset(data: object) -> bool:
    """Return whether ``data`` is a `pyarrow.dataset.Dataset`."""
    return hasattr(type(data), "scanner")
