"""The file options that a model saves. New files inherit them unless their content contradicts them."""

from collections.abc import Iterable, Mapping
from typing import Any

from schuss.errors import OptionError, format_option
from schuss.options import Settings

INHERITED_OPTIONS = "decimal", "encoding", "quoting", "sheet", "skip_rows"

RENAMED_COLUMNS = "renamed_columns"
"""The key of the mapping from header names to ``column_names``. It is empty if the file had no header."""

WHITESPACE_ALIGNED = "aligned"
"""A key that is present if runs of whitespace separated the fields."""


def get_inherited_options(settings: Settings) -> dict[str, Any]:
    """Return the `INHERITED_OPTIONS` that differ from their defaults, as JSON values."""
    options = {}
    for name in INHERITED_OPTIONS:
        value = getattr(settings, name)
        if value != getattr(Settings, name):
            options[name] = value.item() if hasattr(value, "item") else value
    return options


def check_saved_options(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return the validated file options of a model file. Raise `ValueError` or `TypeError` if they are invalid."""
    settings = Settings.parse({name: saved[name] for name in saved.keys() & INHERITED_OPTIONS})
    options = get_inherited_options(settings)
    if RENAMED_COLUMNS in saved:
        options[RENAMED_COLUMNS] = {str(old): str(new) for old, new in saved[RENAMED_COLUMNS].items()}
    if WHITESPACE_ALIGNED in saved:
        options[WHITESPACE_ALIGNED] = True
    return options


def list_names(option: object) -> list[str]:
    """Convert an option that is None, one name or an iterable of names to a list."""
    if option is None:
        return []
    if isinstance(option, Iterable) and not isinstance(option, str):
        return [str(name) for name in option]
    return [str(option)]


def get_column_names(settings: Settings) -> list[str]:
    """Return the validated option ``column_names``, or an empty list if it is not set."""
    names = [name.strip() for name in list_names(settings.column_names)]
    if len(set(names)) < len(names) or not all(names):
        raise OptionError(f"{format_option('column_names')} must hold distinct, non-empty names, not {names!r}.")
    return names
