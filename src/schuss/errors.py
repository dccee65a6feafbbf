"""The exceptions and warnings that schuss raises, and the wording they share."""

import difflib
import re
from collections.abc import Iterable

MAX_LISTED_CHOICES = 20


class SchussError(Exception):
    """Base class of every error that schuss raises deliberately."""


class DataError(SchussError, ValueError):
    """The data cannot be used as given."""


class HugeColumnError(DataError):
    """The squares of a ``column`` overflow. Training raises it with the index, and `train` substitutes the name."""

    def __init__(self, column: int | str) -> None:
        super().__init__(column)
        self.column = column

    def __str__(self) -> str:
        return f"The column {self.column!r} holds numbers so large that their squares overflow. Rescale it."


class OptionError(SchussError, ValueError):
    """An option is unknown, out of range, or incompatible with another."""


class ModelFileError(SchussError, ValueError):
    """A model or checkpoint file is damaged, of a newer format, or not a schuss file."""


class ResourceError(SchussError, RuntimeError):
    """A package, device, cluster or disk that the run needs is missing or has failed."""


class DivergenceError(SchussError, ArithmeticError):
    """The objective grew without bound, in this ``epoch``."""

    def __init__(self, message: str, epoch: int = 0) -> None:
        super().__init__(message)
        self.epoch = epoch


class ConvergenceWarning(UserWarning):
    """A run ended before it could show that it is within ``tol`` of the minimum."""


class DataWarning(UserWarning):
    """New rows differ from the training rows: an unseen level, a missing or extreme value, or no weight."""


def format_option(name: str, value: object = ...) -> str:
    """Return an option, and optionally a literal value for it, as a Python keyword in backticks.

    The command rewrites these spans as flags when it prints a message (`schuss.cli.messages`). The text therefore
    does not depend on the thread or process that builds it, and can be stored in a model.

    >>> format_option("separator"), format_option("header", False)
    ('`separator`', '`header=False`')
    """
    return f"`{name}`" if value is ... else f"`{name}={_to_builtin(value)!r}`"


def _to_builtin(value: object) -> object:
    """Convert NumPy scalars and arrays, whose ``repr`` is not a literal, to built-in types."""
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def escape_control_characters(text: object) -> str:
    """Return ``text`` with each control character as an escape sequence, so that a terminal does not interpret it."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def format_suggestion(name: object, choices: Iterable[object]) -> str:
    """Return a sentence that offers the choice of which ``name`` is a likely misspelling, or else lists the choices."""
    names = list(dict.fromkeys(map(str, choices)))
    if (intended := find_intended_name(str(name), names)) is not None:
        return f"Did you mean {intended!r}?"
    listing = ", ".join(map(repr, names[:MAX_LISTED_CHOICES]))
    if len(names) > MAX_LISTED_CHOICES:
        listing += ", ..."
    return f"Choose from {listing}." if names else ""


def find_intended_name(name: str, choices: Iterable[str]) -> str | None:
    """Return the choice of which ``name`` is a likely misspelling, or None. Case and word separators are ignored."""
    key = _normalize_name(name)
    choice_by_key = {_normalize_name(choice): choice for choice in reversed(list(choices))}
    candidates = difflib.get_close_matches(key, choice_by_key, n=10, cutoff=0.5)
    return next((choice_by_key[candidate] for candidate in candidates if _is_misspelling(key, candidate)), None)


def _normalize_name(name: str) -> str:
    """Return ``name`` case-folded and without word separators."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def _is_misspelling(name: str, candidate: str) -> bool:
    """Return whether two names differ by one typing error, or two if they are long.

    Names that differ in their digits, such as ``sensor1`` and ``sensor2``, name different things.
    """
    if re.findall(r"\d+", name) != re.findall(r"\d+", candidate):
        return False
    operations = difflib.SequenceMatcher(None, name, candidate, autojunk=False).get_opcodes()
    edit_count = sum(
        max(stop - start, other_stop - other_start)
        for tag, start, stop, other_start, other_stop in operations
        if tag != "equal"
    )
    is_transposition = edit_count == 2 and sorted(name) == sorted(candidate)
    is_repetition = edit_count == 1 and set(name) == set(candidate)
    length = max(len(name), len(candidate))
    max_edit_count = 0 if length < 3 else 1 if length < 10 else 2
    return is_transposition or is_repetition or edit_count <= max_edit_count
