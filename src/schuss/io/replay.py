"""Copy an input that can be read only once, so that it can be read repeatedly."""

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from schuss.io.input_types import is_files


def make_replayable(data: Any, stack: ExitStack) -> Any:
    """Return ``data``, or a copy if it is standard input, a pipe or an Arrow stream. ``stack`` deletes the copy."""
    if is_files(data):
        if isinstance(data, list | tuple):
            return [_copy_pipe(path, stack) for path in data]
        return _copy_pipe(data, stack)
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "__len__"):
        import pyarrow

        return pyarrow.RecordBatchReader.from_stream(data).read_all()
    return data


def _copy_pipe(path: str | os.PathLike[str], stack: ExitStack) -> str | os.PathLike[str]:
    """Return the path of a temporary copy if ``path`` is ``-`` or a pipe, and otherwise ``path`` itself."""
    is_standard_input = path == "-"
    if not is_standard_input and (not os.path.exists(path) or os.path.isfile(path) or os.path.isdir(path)):
        return path
    directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="schuss-"))
    copy_path = Path(directory, "stdin" if is_standard_input else os.path.basename(path))
    with (
        nullcontext(sys.stdin.buffer) if is_standard_input else open(path, "rb") as source,
        copy_path.open("wb") as destination,
    ):
        shutil.copyfileobj(source, destination)
    return copy_path
