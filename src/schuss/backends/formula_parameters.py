"""The form in which compiled code receives the parameters of a loss or an optimizer."""

import collections
import functools
from typing import Any

from schuss.formulas.formula import Formula


@functools.cache
def make_parameter_tuple(formula_type: type[Formula], names: tuple[str, ...]) -> Any:
    """Return the named tuple class whose instances are ``self`` in a formula's compiled methods."""
    tuple_type = collections.namedtuple("ParameterTuple", names or ("unused",))  # type: ignore[misc]
    if formula_type.is_built_in():
        # The kernel cache pickles argument types, and pickle finds a class by its qualified name.
        tuple_type.__module__ = formula_type.__module__
        tuple_type.__qualname__ = f"{formula_type.__qualname__}.ParameterTuple"
        formula_type.ParameterTuple = tuple_type  # type: ignore[attr-defined]
    return tuple_type
