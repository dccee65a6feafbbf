"""Validate the records and arrays of a model or checkpoint file, with errors that name the invalid field."""

import re
import reprlib
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from schuss.errors import ModelFileError


def build_field_error(name: str, complaint: str) -> ModelFileError:
    """Return the error for the field ``name``. ``complaint`` completes the sentence, as in ``"is missing"``."""
    return ModelFileError(f"Invalid model file: `{name}` {complaint}.")


def parse_record[Record](value: object, record_type: type[Record], name: str) -> Record:
    """Convert parsed JSON to ``record_type``: a TypedDict, a dataclass, a `msgspec.Struct` or a container of them.

    >>> parse_record({"rows": "3"}, dict[str, list[int]], "fit")
    Traceback (most recent call last):
    schuss.errors.ModelFileError: Invalid model file: `fit[...]` is invalid: expected array, got str.
    """
    import msgspec  # takes 10 ms, which only loading needs to pay

    try:
        return msgspec.convert(value, record_type)
    except msgspec.ValidationError as error:
        message, _, location = str(error).partition(" - at ")
        name += location.rpartition("$")[2].rstrip("`")
        if missing := re.fullmatch(r"Object missing required field `(.*)`", message):
            raise build_field_error(f"{name}.{missing[1]}", "is missing") from None
        message = message.replace("`", "")
        raise build_field_error(name, f"is invalid: {message[0].lower()}{message[1:]}") from None


def check_field(name: str, value: object, is_valid: object, expected: str) -> None:
    """Raise `ModelFileError` unless ``is_valid``. ``expected`` describes the valid values."""
    if not is_valid:
        raise build_field_error(name, f"is {reprlib.repr(value)}, expected {expected}")


def check_array(
    name: str, array: NDArray[Any] | None, shape: tuple[int | None, ...], dtype: DTypeLike = float
) -> NDArray[Any]:
    """Return ``array`` if it has this ``shape`` and ``dtype``, or raise `ModelFileError`. None matches any length.

    >>> check_array("scale", np.ones(3), (4,))
    Traceback (most recent call last):
    schuss.errors.ModelFileError: Invalid model file: `scale` has shape (3,), expected (4,).
    """
    if array is None:
        raise build_field_error(name, "is missing")
    if array.ndim != len(shape):
        raise build_field_error(name, f"has shape {array.shape}, expected {len(shape)} dimensions")
    expected = tuple(actual if length is None else length for actual, length in zip(array.shape, shape, strict=True))
    if array.shape != expected:
        raise build_field_error(name, f"has shape {array.shape}, expected {expected}")
    if array.dtype != dtype:
        raise build_field_error(name, f"has dtype {array.dtype}, expected {np.dtype(dtype)}")
    return array
