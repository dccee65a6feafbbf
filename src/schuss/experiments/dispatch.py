"""Let an experiment take the arguments of `schuss.minimize` in place of those of `schuss.train`."""

import functools
from collections.abc import Callable
from typing import Any


def accept_function[Result](
    function_experiment: Callable[..., Result],
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Return a decorator that calls ``function_experiment`` instead if the first argument is a gradient function.

    One signature cannot serve both, since ``data`` is the first parameter of one and the third of the other.
    """

    def decorate(table_experiment: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(table_experiment)
        def run_experiment(*arguments: Any, **options: Any) -> Result:
            has_function = callable(arguments[0]) if arguments else "gradient" in options
            return (function_experiment if has_function else table_experiment)(*arguments, **options)

        return run_experiment

    return decorate
