"""The files in which both backends cache compiled kernels, and the source digest that invalidates them."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from schuss import archive

PACKAGE_DIRECTORY = Path(__file__).parents[1]
CHECKSUM_BYTES = hashlib.sha256().digest_size


def read_cache_entry(path: Path) -> bytes | None:
    """Return the payload that `write_cache_entry` wrote, or None if the file is absent, unreadable or corrupt."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    payload = content[CHECKSUM_BYTES:]
    return payload if content[:CHECKSUM_BYTES] == hashlib.sha256(payload).digest() else None


def write_cache_entry(path: Path, payload: bytes) -> None:
    """Write ``payload`` atomically, after its checksum. A full or read-only disk leaves the cache as it was."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with archive.write_atomically(path) as file:
            file.write(hashlib.sha256(payload).digest() + payload)


@functools.cache
def compute_source_digest() -> str:
    """Return a digest of every source file of the package.

    A kernel inlines functions and constants from other modules, and a list of those would go stale unnoticed.
    """
    digest = hashlib.sha256()
    for directory, subdirectories, file_names in os.walk(PACKAGE_DIRECTORY):
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        for file_name in sorted(name for name in file_names if name.endswith(".py")):
            with open(os.path.join(directory, file_name), "rb", buffering=0) as file:
                digest.update(file.read())
    return digest.hexdigest()
