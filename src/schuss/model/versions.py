"""Detect concurrent updates of a model file, so that saving one never discards another."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from schuss import archive
from schuss.errors import ModelFileError, format_option


class FileVersion(NamedTuple):
    """A file's checksum, and the model's ``update_count``, when the model last loaded or saved that file."""

    checksum: bytes | None
    update_count: int


class FileVersions:
    """The files that one model was loaded from or saved to, for optimistic concurrency control."""

    def __init__(self) -> None:
        self.update_count = 0
        self._versions: dict[str, FileVersion] = {}
        self._save_lock = threading.Lock()

    def record_version(self, path: archive.FilePath, checksum: bytes | None, update_count: int = 0) -> None:
        """Remember that ``path`` had this ``checksum`` when it held the model after ``update_count`` updates."""
        self._versions[os.path.realpath(path)] = FileVersion(checksum, update_count)

    @contextlib.contextmanager
    def guard_save(self, path: archive.FilePath, overwrite: bool) -> Iterator[None]:
        """Run a save, unless both the model and the file have changed since their last common version."""
        with self._save_lock, contextlib.ExitStack() as stack:
            update_count = self.update_count
            version = self._versions.get(os.path.realpath(path))
            if version is not None and version.update_count != update_count and os.path.isfile(path):
                stack.enter_context(lock_model_file(path))
                if not overwrite and read_checksum(path) != version.checksum:
                    raise ModelFileError(
                        f"{path} was changed by another writer after this model loaded or saved it, and saving would "
                        "discard that change. Load the file again and repeat the update, or save to another path, "
                        f"or call save with {format_option('overwrite', True)}."
                    )
            yield
            self.record_version(path, read_checksum(path), update_count)


def read_checksum(path: archive.FilePath) -> bytes | None:
    """Return the checksum that ends an archive, or None if ``path`` is not a regular file."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - archive.CHECKSUM_BYTES, 0))
        return file.read()


@contextlib.contextmanager
def lock_model_file(path: archive.FilePath) -> Iterator[None]:
    """Hold an exclusive, reentrant lock on a model's path. The operating system releases it if the process dies."""
    from filelock import FileLock

    model_path = Path(path).resolve()
    lock_path = model_path.with_name(f".{model_path.name[:40]}.lock")
    lock = FileLock(lock_path, is_singleton=True)
    with lock:
        try:
            yield
        finally:
            if lock.lock_counter == 1:
                # A waiter that locks the unlinked file retries. Windows cannot unlink an open file.
                with contextlib.suppress(OSError):
                    lock_path.unlink()
