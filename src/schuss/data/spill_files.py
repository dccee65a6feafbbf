"""Anonymous temporary files, which are private, and which the system removes even if the process is killed."""

import errno
import os
import pickle
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Protocol

from schuss.errors import ResourceError, format_option

MIN_SEGMENT_BYTES = 2**27


@contextmanager
def translate_spill_errors() -> Iterator[None]:
    """Turn an `OSError` from writing a temporary file into a `ResourceError` with the remedies."""
    try:
        yield
    except OSError as error:
        cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror
        raise ResourceError(
            f"Cannot write temporary data in {tempfile.gettempdir()}: {cause}. "
            f"Free some space, point TMPDIR at another disk, or raise {format_option('memory')}."
        ) from None


def open_spill_file(stack: ExitStack) -> IO[bytes]:
    """Return a temporary file that lasts until ``stack`` closes."""
    file = tempfile.TemporaryFile(prefix="schuss-")  # noqa: SIM115

    def close_quietly() -> None:
        with suppress(OSError):  # closing retries a write that has already failed
            file.close()

    stack.callback(close_quietly)
    return file


class Spoolable(Protocol):
    """A picklable value that knows its approximate size in memory."""

    @property
    def nbytes(self) -> int: ...


class Spool[Batch: Spoolable]:
    """A sequence of batches for repeated iteration. Those past ``budget`` bytes are on disk until ``stack`` closes.

    They are spilled to several files, the segments, so that the last iteration frees disk space as it proceeds.
    """

    def __init__(self, budget: int, stack: ExitStack) -> None:
        self.free_bytes = budget
        self.segments: list[IO[bytes]] = []
        self._stack = stack
        self._resident_batches: deque[Batch] = deque()
        self._spilled_bytes = 0
        self._segment_end = 0  # the value of `_spilled_bytes` at which the next segment starts

    def add_batch(self, batch: Batch) -> None:
        """Append ``batch``. Once one has been spilled, all later ones are, which preserves their order."""
        self.free_bytes -= batch.nbytes
        if self.free_bytes >= 0:
            self._resident_batches.append(batch)
            return
        with translate_spill_errors():
            if self._spilled_bytes >= self._segment_end:
                self.segments.append(open_spill_file(self._stack))
                # Geometric growth limits the number of open files.
                self._segment_end = self._spilled_bytes + max(MIN_SEGMENT_BYTES, self._spilled_bytes // 8)
            segment = self.segments[-1]
            start = segment.tell()
            pickle.dump(batch, segment, pickle.HIGHEST_PROTOCOL)
            segment.flush()
            self._spilled_bytes += segment.tell() - start

    def iter_batches(self, *, consume: bool = False) -> Iterator[Batch]:
        """Yield the batches in order. With ``consume``, release the memory and the segments that have been read."""
        if consume:
            while self._resident_batches:
                yield self._resident_batches.popleft()
        else:
            yield from self._resident_batches
        for segment in self.segments:
            end = segment.seek(0, os.SEEK_END)
            segment.seek(0)
            while segment.tell() < end:
                yield pickle.load(segment)  # only this process has access to the file
            if consume:
                segment.close()
