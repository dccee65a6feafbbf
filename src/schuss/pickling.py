"""Fast pickling of objects that hold many small values."""

import pickle
from collections.abc import Callable

type Reduction = tuple[Callable[[bytes], object], tuple[bytes]]


def reduce_to_bytes(constructor: Callable[..., object], *args: object) -> Reduction:
    """Return a ``__reduce__`` value that unpickles as ``constructor(*args)``, and holds a single bytes object.

    joblib's pickler is written in Python, so it is slow on many small values; this leaves them to the C pickler.
    """
    return _construct_from_bytes, (pickle.dumps((constructor, args), pickle.HIGHEST_PROTOCOL),)


def _construct_from_bytes(pickled: bytes) -> object:
    """Invert `reduce_to_bytes`."""
    constructor, args = pickle.loads(pickled)
    return constructor(*args)
