"""The rows of some segments of a split."""

from typing import Any, NamedTuple

from schuss.features.matrices import InputData
from schuss.features.targets import VectorArgument


class RowSubset(NamedTuple):
    """Some rows, with their target, and with their values of ``time`` and of `schuss.options.ROW_OPTIONS`."""

    data: InputData
    target: VectorArgument
    options: dict[str, Any]
