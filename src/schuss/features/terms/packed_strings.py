"""A long list of strings, in a sixth of the memory that Python objects take."""

from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from schuss.io.arrow import to_string_array


class PackedStrings(Sequence[str]):
    """An immutable sequence of ``strings`` in one Arrow array.

    >>> strings = PackedStrings(["a", "b"])
    >>> strings[-1], strings[:1], "b" in strings, list(strings)
    ('b', ['a'], True, ['a', 'b'])
    """

    def __init__(self, strings: Iterable[str]) -> None:
        self._array = to_string_array(strings)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[str]:
        yield from self._array.to_pylist()

    @overload
    def __getitem__(self, index: int) -> str: ...

    @overload
    def __getitem__(self, index: slice) -> list[str]: ...

    def __getitem__(self, index: int | slice) -> str | list[str]:
        return list(self._array[index].to_pylist()) if isinstance(index, slice) else str(self._array[index].as_py())
