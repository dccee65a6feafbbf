"""The commands' output: notices, summaries, JSON, and the check that an output file is not an input."""

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import schuss
from schuss.cli.messages import rewrite_options
from schuss.errors import DataError, OptionError, escape_control_characters


def print_notice(message: str) -> None:
    """Write one printable line to standard error, with its options as flags."""
    print(escape_control_characters(rewrite_options(message)), file=sys.stderr, flush=True)


def print_summary(model: "schuss.Model", top: int = 20) -> None:
    """Write a model's summary to standard output, with the options in its notes as flags."""
    print(rewrite_options(model.summary(top), user_text="\n".join(model.encoder.list_user_text())), flush=True)


def print_json(record: Mapping[str, object]) -> None:
    """Write one JSON object to standard output. JSON has no NaN or infinity, so those become null."""
    finite_record = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in record.items()
    }
    print(json.dumps(finite_record, indent=2))


def check_output_path(path: str, inputs: Iterable[object]) -> None:
    """Raise `OptionError` if ``path`` is not writable, or is among the paths in ``inputs``. Call it before any work."""
    if path in ("", "-") or os.path.isdir(path):
        raise OptionError(f"The output must be a file, not {'standard output' if path == '-' else 'a directory'}.")
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a named pipe
        return
    directory = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(directory) or path.endswith(("/", os.sep)):
        raise OptionError(f"Cannot write {path}: there is no directory {os.path.dirname(path) or directory}.")
    if not os.access(directory, os.W_OK) or (os.path.exists(path) and not os.access(path, os.W_OK)):
        raise OptionError(f"Cannot write {path}: permission denied.")
    for source in inputs:
        if not isinstance(source, str):
            continue
        if any(_is_same_file(path, input_path) for input_path in _expand_input(source)):
            raise OptionError(f"Writing {path} would destroy one of this command's inputs. Choose another name.")
        if os.path.isdir(source) and Path(path).resolve().is_relative_to(Path(source).resolve()):
            raise OptionError(f"Cannot write {path} in the input directory {source}: it would later be read as data.")


def _expand_input(source: str) -> list[str]:
    """Return ``source`` and, if it is a directory or a pattern, the files that it names."""
    from schuss.io.paths import expand_paths

    try:
        return [source, *(file.path for file in expand_paths([source]))]
    except DataError:  # reading reports this, unless the source is another output or exists only on a cluster
        return [source]


def _is_same_file(path: str, input_path: str) -> bool:
    """Compare inodes, or resolved paths if either file does not exist. ``-`` is standard input."""
    with suppress(OSError):
        return os.path.samestat(os.stat(path), os.stat(sys.stdin.fileno() if input_path == "-" else input_path))
    return os.path.realpath(path) == os.path.realpath(input_path)
