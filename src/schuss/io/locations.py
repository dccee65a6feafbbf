"""How error messages locate a row in its source."""

from collections.abc import Callable

RowLocator = Callable[[int], str]
"""Maps a row's index within its batch to a description of its location, such as ``line 7 of sales.csv``.

It is called only to build an error message, so it may read the file again.
"""
