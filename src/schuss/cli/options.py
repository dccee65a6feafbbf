"""Build flags from `schuss.options.OPTIONS`, and parse their text into Python values.

`Settings` checks every value, so text that cannot be parsed here is passed on unchanged.
"""

import argparse
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import schuss
from schuss.errors import OptionError
from schuss.options import ANYTHING, FLAG, FUNCTION, NAMES, OPTIONS, PATH, TEXT

BOOLEAN_STRINGS = {"true": True, "yes": True, "false": False, "no": False}

BOOLEAN_OPTIONS = {
    name for name, field in OPTIONS.items() if field.metadata["constraint"] is FLAG or field.default is False
}
"""The options whose flags stand alone, or take one of `BOOLEAN_STRINGS`."""

LIST_OPTIONS = {name for name, field in OPTIONS.items() if field.metadata["constraint"] is NAMES}

LIST_ITEM = re.compile(r'\s*(?:"(?P<quoted>(?:[^"]|"")*)")?(?P<rest>[^,\r\n]*)')

GRID_SEPARATOR = re.compile(r",(?!\s*\w+=)")
"""A comma between values. One before ``name=`` is inside a value, as in ``inverse:0.1,gamma=0.01``."""

NETWORK_SEPARATOR = re.compile("/")
"""Separates several values of ``--hidden-sizes``, each of which has commas."""


class QuotedName(str):
    """A list item that was written in double quotes, and so is never the keyword ``none``."""


def format_flag(name: str) -> str:
    """Return the flag of an option."""
    return "--" + name.replace("_", "-")


def add_training_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the training data and its target."""
    data_help = "Files, directories or glob patterns: CSV, Parquet, JSON Lines, xlsx, LIBSVM and more; - is stdin."
    parser.add_argument("data", nargs="+", metavar="DATA", help=data_help)
    parser.add_argument("-t", "--target", metavar="COL", help="The column to predict. A LIBSVM file needs none.")


def add_threshold_argument(parser: argparse.ArgumentParser) -> None:
    """Add the decision threshold of a binary classifier."""
    help_text = "Predict the second of two classes from this probability on, or without probabilities, this score."
    parser.add_argument("--threshold", type=_parse_number, metavar="X", help=help_text)


def get_training_data(arguments: argparse.Namespace) -> str | list[str]:
    """Return the ``data`` argument for `schuss.train`: one path, or a list of several."""
    paths: list[str] = arguments.data
    return paths if len(paths) > 1 else paths[0]


def add_options(parser: argparse.ArgumentParser, names: Collection[str] = OPTIONS, **defaults: object) -> None:
    """Add a flag for each of ``names``. The help shows ``defaults``; a flag that is not given is absent once parsed."""
    groups: dict[str, argparse._ArgumentGroup] = {}
    for name in names:
        metadata = OPTIONS[name].metadata
        if metadata["constraint"] is FUNCTION:
            continue
        group_name = metadata["group"]
        if group_name not in groups:
            groups[group_name] = parser.add_argument_group(group_name, argument_default=argparse.SUPPRESS)
        group = groups[group_name]
        flag = format_flag(name)
        help_text = metadata["help"].replace("%", "%%") + _format_default(defaults.get(name, OPTIONS[name].default))
        if name in BOOLEAN_OPTIONS:
            group.add_argument(flag, nargs="?", metavar="yes|no", help=help_text)
            negated_flag = format_flag(f"no_{name}")
            group.add_argument(negated_flag, dest=name, action="store_const", const="no", help=argparse.SUPPRESS)
        elif name in LIST_OPTIONS:
            group.add_argument(flag, type=split_names, action="extend", metavar="A,B", help=help_text)
        else:
            group.add_argument(flag, metavar="X", help=help_text)


def parse_options(arguments: argparse.Namespace, grid_options: Collection[str] = ()) -> dict[str, Any]:
    """Return the options that were given, as `schuss.train` takes them.

    Each of ``grid_options`` may hold several comma-separated values, and then becomes a list.
    """
    options: dict[str, Any] = {}
    for name, argument in vars(arguments).items():
        if name not in OPTIONS:
            continue
        if isinstance(argument, list):
            is_unset = argument == ["none"] and not isinstance(argument[0], QuotedName)
            options[name] = None if is_unset else [str(item) for item in argument]
        else:
            separator = NETWORK_SEPARATOR if name == "hidden_sizes" else GRID_SEPARATOR
            texts = separator.split(argument) if name in grid_options else [argument]
            values = [_parse_value(name, text) for text in texts]
            options[name] = values if len(values) > 1 else values[0]
    return options


def split_names(text: str) -> list[str]:
    """Split a list at commas and line breaks. An item in double quotes is taken verbatim, with ``""`` for a quote."""
    names: list[str] = []
    for match in LIST_ITEM.finditer(text):
        if match["quoted"] is not None:
            names.append(QuotedName((match["quoted"] + match["rest"].rstrip()).replace('""', '"')))
        elif name := match["rest"].strip():
            names.append(name)
    return names


def attach_values(argv: Sequence[str]) -> Iterator[str]:
    """Yield ``argv`` with ``flag=value`` wherever argparse would misparse two arguments.

    It would take a path after a Boolean flag for that flag's value, and a value such as ``-200,-999`` for a flag.
    """
    boolean_flags = {format_flag(name) for name in BOOLEAN_OPTIONS}
    index = 0
    while index < len(argv):
        argument = argv[index]
        index += 1
        next_argument = argv[index] if index < len(argv) else ""
        if argument in boolean_flags and not _is_boolean_flag_value(next_argument):
            yield f"{argument}=yes"
        elif re.fullmatch(r"--[\w-]+", argument) and re.match(r"-[\d.]", next_argument):
            yield f"{argument}={next_argument}"
            index += 1
        else:
            yield argument


def _is_boolean_flag_value(text: str) -> bool:
    """Return whether ``text`` is a list of Booleans, ``none`` or integers, which ``--average`` takes."""
    return all(item in BOOLEAN_STRINGS or item == "none" or item.isdigit() for item in text.lower().split(","))


def _format_default(default: object) -> str:
    """Return the suffix of a flag's help that shows its default."""
    if isinstance(default, bool):
        return " [yes]" if default else " [no]"
    return "" if default is None else f" [{default}]"


def _parse_value(name: str, text: str) -> object:
    """Return the value of the option ``name`` that ``text`` denotes."""
    metadata = OPTIONS[name].metadata
    if text.lower() == "none":
        return None
    if text in metadata["choices"]:
        return text
    if name in BOOLEAN_OPTIONS and text.lower() in BOOLEAN_STRINGS:
        return BOOLEAN_STRINGS[text.lower()]
    if name in VALUE_PARSERS:
        return VALUE_PARSERS[name](text)
    return text if metadata["constraint"] in (ANYTHING, TEXT, PATH) else _parse_number(text)


def _parse_number(text: str) -> int | float | str:
    """Return ``text`` as a number, or unchanged if it is none."""
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            continue
    return text


def _parse_numbers(text: str) -> object:
    return [_parse_number(item) for item in text.split(",")] if "," in text else _parse_number(text)


def _parse_learning_rate(text: str) -> object:
    if ":" not in text:
        return _parse_number(text)
    from schuss.formulas.schedules import parse_schedule  # imports NumPy

    return parse_schedule(text)


def _parse_optimizer(text: str) -> object:
    if ":" not in text:
        return text
    from schuss.formulas.optimizers import Optimizer

    return Optimizer.parse(text, "optimizer")


def _parse_class_weights(text: str) -> dict[str, int | float | str]:
    requirement = "--class-weight must be 'balanced' or pairs such as 'spam=5,ham=1'"
    return {label: _parse_number(weight) for label, weight in _split_assignments(text, requirement)}


def _parse_reference_levels(text: str) -> dict[str, str]:
    levels = {}
    for pair in split_names(text):
        column, _, level = pair.partition("=")
        if not level:
            raise OptionError(f"--reference-levels must be pairs such as 'region=north,fuel=diesel', not {text!r}.")
        levels[column.strip()] = level.strip()
    return levels


def _parse_directions(text: str) -> dict[str, str]:
    requirement = "--monotonic must be pairs such as 'age=increasing,price=decreasing'"
    return {column: direction.strip().lower() for column, direction in _split_assignments(text, requirement)}


def _split_assignments(text: str, requirement: str) -> Iterator[tuple[str, str]]:
    """Yield each name, which may contain ``=``, and its value. ``requirement`` begins the error message."""
    for assignment in split_names(text):
        name, _, value = assignment.rpartition("=")
        if not name:
            raise OptionError(f"{requirement}, not {text!r}.")
        yield name.strip(), value


def _parse_separator(text: str) -> str:
    return "\t" if text in ("tab", r"\t") else text


VALUE_PARSERS: dict[str, Callable[[str], object]] = {
    "alpha": _parse_numbers,
    "hidden_sizes": lambda text: [_parse_number(item) for item in text.split(",")],
    "optimizer": _parse_optimizer,
    "learning_rate": _parse_learning_rate,
    "class_weight": _parse_class_weights,
    "initial": lambda path: schuss.load(path),  # the lambda defers the import of `load`
    "monotonic": _parse_directions,
    "reference_levels": _parse_reference_levels,
    "validation": _parse_number,
    "cluster": _parse_number,
    "separator": _parse_separator,
}
