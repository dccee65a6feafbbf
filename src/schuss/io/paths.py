"""Expand paths, directories and glob patterns to files, and parse the Hive partition values in their paths."""

import glob
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from schuss.errors import DataError, find_intended_name
from schuss.io.table import normalize_name

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
MARKER_PREFIXES = "_SUCCESS", "_metadata", "_common_metadata", "_committed_", "_started_", "_temporary"
TRANSACTION_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class InputFile(NamedTuple):
    """A file's ``path``, and the keys of the ``key=value`` directories that partition the input."""

    path: str
    partition_keys: Collection[str] = ()

    def get_partition_values(self, requested_names: Collection[str]) -> dict[str, str]:
        """Return the values in the path of `partition_keys` and ``requested_names``. A missing value is empty."""
        path = _make_absolute(self.path)
        if "=" not in path:
            return {}
        keys = {*map(normalize_name, self.partition_keys), *map(normalize_name, requested_names)}
        values = _parse_partitions(Path(path).parent)
        return {key: value for key, value in values.items() if normalize_name(key) in keys}


def expand_paths(patterns: Sequence[str | os.PathLike[str]], defaults_version: int = 2) -> list[InputFile]:
    """Return the files that ``patterns`` name, in order. A pattern is expanded only if no file has its name."""
    paths: list[str] = []
    roots = []
    for pattern in patterns:
        root, matched = _expand_pattern(os.fspath(pattern), recursive=defaults_version >= 2)
        roots.append(_make_absolute(root))
        paths += matched
    if not any("=" in path for path in paths):
        return list(map(InputFile, paths))
    root = os.path.commonpath(roots)
    keys = [set(_parse_partitions(Path(_make_absolute(path)).parent.relative_to(root))) for path in paths]
    common_keys = sorted(set.intersection(*keys))
    return [InputFile(path, common_keys) for path in paths]


def _make_absolute(path: str) -> str:
    """Return the absolute path with ``~`` expanded. Symbolic links stay, since their names may hold partitions."""
    return os.path.abspath(os.path.expanduser(path))


def _parse_partitions(directory: Path) -> dict[str, str]:
    """Return the URL-decoded ``key=value`` components of ``directory``. Hive's null becomes an empty string."""
    pairs = [name.split("=", 1) for name in directory.parts if "=" in name[1:]]
    return {unquote(key): "" if value == HIVE_NULL else unquote(value) for key, value in pairs}


def _expand_pattern(pattern: str, recursive: bool) -> tuple[str, list[str]]:
    """Return the deepest directory that ``pattern`` names without a wildcard, and the matching files."""
    path = Path(os.path.expanduser(pattern))
    if pattern == "-" or (os.path.exists(path) and not os.path.isdir(path)):
        return str(path.parent), [pattern]
    if os.path.isdir(path):
        root = path
        matches = [str(path)]
    else:
        root = Path(*itertools.takewhile(lambda name: glob.escape(name) == name, path.parent.parts))
        matches = sorted(glob.glob(str(path), recursive=recursive))
    if not matches:
        sibling_names = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        intended_name = find_intended_name(path.name, sibling_names)
        suggestion = "" if intended_name is None else f" Did you mean {intended_name!r}?"
        raise DataError(f"There is no file {pattern!r}.{suggestion}")
    files: list[str] = []
    for match in matches:
        if not any(name.startswith(MARKER_PREFIXES) for name in Path(match).parts[len(root.parts) :]):
            files += _iter_data_files(match) if os.path.isdir(match) else [match]
    if not files:
        raise DataError(f"There is no data file in {pattern!r}.")
    return str(root), list(dict.fromkeys(files))


def _iter_data_files(directory: str) -> Iterator[str]:
    """Yield the data files at any depth. As in Spark and Arrow, names that start with ``_`` or ``.`` are metadata."""
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        for entry in entries:
            if entry.name in TRANSACTION_LOGS:
                raise DataError(
                    f"{directory} is a {TRANSACTION_LOGS[entry.name]} table, whose files may hold deleted rows. "
                    "Open it with that format's library, and pass it as an Arrow dataset or a data frame."
                )
        for entry in entries:
            is_partition = entry.name.startswith("_") and "=" in entry.name
            if entry.name.startswith(("_", ".", "~$")) and not is_partition:
                continue
            if entry.is_dir():
                yield from _iter_data_files(entry.path)
            elif entry.stat().st_size:
                yield entry.path
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
