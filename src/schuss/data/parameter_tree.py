"""The parameters of `schuss.minimize` as the user holds them: one array, or nested lists and dicts of arrays."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import DataError


class Leaf(NamedTuple):
    """One array of a tree. ``name`` is how Python indexes it, such as ``theta['w']``."""

    name: str
    shape: tuple[int, ...]
    span: slice
    """Its elements in the flat vector."""

    def get_element_name(self, index: int) -> str:
        """Return the name of the element at ``index`` of the flattened leaf, such as ``theta['w'][0, 2]``."""
        indices = ", ".join(map(str, np.unravel_index(index, self.shape))) if self.shape else ""
        return f"{self.name}[{indices}]" if indices else self.name


class ParameterTree:
    """Converts between values that are structured like ``example`` and flat arrays of shape (1, size)."""

    def __init__(self, example: Any) -> None:
        self.leaves: list[Leaf] = []
        self.size = 0
        self._root = self._build_node(example, "theta")

    def flatten(self, value: Any, description: str) -> Array:
        """Return a new flat array. Raise a `DataError` that starts with ``description`` for another structure."""
        if isinstance(self._root, Leaf):
            return _convert_leaf(value, self._root, description).reshape(1, -1)
        flat = np.empty((1, self.size))
        for leaf, item in _match_leaves(self._root, value, description):
            flat[0, leaf.span] = _convert_leaf(item, leaf, description).ravel()
        return flat

    def unflatten(self, flat: Array) -> Any:
        """Return a copy of ``flat`` in the user's structure."""
        if isinstance(self._root, Leaf):
            return flat.reshape(self._root.shape).copy()
        return _fill_node(self._root, flat.ravel().copy())

    def get_element_names(self) -> list[str]:
        """Return the name of each element of the flat vector."""
        return [leaf.get_element_name(index) for leaf in self.leaves for index in range(math.prod(leaf.shape))]

    def _build_node(self, value: Any, name: str) -> Any:
        """Return ``value`` with a `Leaf` in place of each array, and append those to ``leaves``."""
        if isinstance(value, Mapping):
            return {key: self._build_node(item, f"{name}[{key!r}]") for key, item in value.items()}
        if _is_branch(value):
            return _rebuild(value, [self._build_node(item, f"{name}[{index}]") for index, item in enumerate(value)])
        shape = np.shape(value)
        self.leaves.append(Leaf(name, shape, slice(self.size, self.size + math.prod(shape))))
        self.size += math.prod(shape)
        return self.leaves[-1]


def _is_branch(value: object) -> bool:
    """Return whether ``value`` is a sequence of arrays. Nested lists of plain numbers that form one array are not."""
    if not isinstance(value, list | tuple):
        return False
    if any(isinstance(item, Mapping) or getattr(item, "ndim", 0) or _is_branch(item) for item in value):
        return True
    return len({np.shape(item) for item in value}) > 1


def _rebuild(sequence: Any, items: list[Any]) -> Any:
    """Return ``items`` in the type of ``sequence``: a list, a tuple or a named tuple."""
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)


def _fill_node(node: Any, vector: Array) -> Any:
    """Return ``node`` with a view of ``vector`` in place of each `Leaf`."""
    if isinstance(node, Leaf):
        return vector[node.span].reshape(node.shape)
    if isinstance(node, dict):
        return {key: _fill_node(child, vector) for key, child in node.items()}
    return _rebuild(node, [_fill_node(child, vector) for child in node])


def _match_leaves(node: Any, value: Any, description: str) -> Iterator[tuple[Leaf, Any]]:
    """Yield each leaf of ``node`` with the item of ``value`` at the same position."""
    if isinstance(node, Leaf):
        yield node, value
        return
    keys = node.keys() if isinstance(node, dict) else range(len(node))
    if isinstance(node, dict):
        is_match = isinstance(value, Mapping) and value.keys() == keys
    else:
        is_match = isinstance(value, list | tuple) and len(value) == len(node)
    if not is_match:
        raise DataError(f"{description} has {_describe(value)} where the parameters have {_describe(node)}.")
    for key in keys:
        yield from _match_leaves(node[key], value[key], description)


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a sequence of length {len(value)}"
    return f"a value of type {type(value).__name__}"


def _convert_leaf(value: Any, leaf: Leaf, description: str) -> Array:
    """Return ``value`` as a new C-contiguous float64 array of the shape of ``leaf``."""
    try:
        array = np.array(value, float, order="C")
    except (TypeError, ValueError):
        raise DataError(f"{description} has {_describe(value)} where {leaf.name} is an array of numbers.") from None
    if array.shape != leaf.shape:
        raise DataError(
            f"{description} has shape {array.shape}, but {leaf.name} has shape {leaf.shape}. "
            "Check for unintended broadcasting, such as an array of shape (n, 1) minus one of shape (n,)."
        )
    return array
