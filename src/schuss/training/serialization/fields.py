"""The field types and conversions that the records share."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from schuss.data.blocks import Array

MAX_INT64 = 2**63 - 1

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_INT64)]
PositiveCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_INT64)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
UnitFloat = Annotated[float, msgspec.Meta(ge=0, le=1)]

type JsonObject = dict[str, Any]
type NamedArrays = dict[str, Array]


def to_json_object(record: msgspec.Struct) -> JsonObject:
    """Return ``record`` in built-in types. Its fields may hold NumPy scalars."""
    json_object: JsonObject = msgspec.to_builtins(record, enc_hook=lambda scalar: scalar.tolist())
    return json_object


def add_prefix(prefix: str, arrays: Mapping[str, Array]) -> NamedArrays:
    """Return ``arrays`` under the names ``prefix.name``."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_prefix(prefix: str, arrays: Mapping[str, Array]) -> NamedArrays:
    """Return the arrays named ``prefix.name``, under their bare names."""
    return {name.removeprefix(f"{prefix}."): array for name, array in arrays.items() if name.startswith(f"{prefix}.")}
