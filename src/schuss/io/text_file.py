"""Read a text file, which may be compressed, in chunks of whole lines."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, TextIO, cast

import pyarrow as pa

from schuss.data.limits import MAX_ROW_BYTES
from schuss.errors import DataError, OptionError, format_option

HEAD_LENGTH = 2**16
"""The number of leading characters from which the format and the layout are inferred."""

GZIP_MAGIC = b"\x1f\x8b"
BZIP2_MAGIC = b"BZh"
BZIP2_BLOCK_MAGIC = b"1AY&SY"
XZ_MAGIC = b"\xfd7zXZ\0"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
ZIP_MAGIC = b"PK\x03\x04"
ZIP_ENCRYPTED_FLAG = 1
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert I/O and decompression errors to a `DataError` that names the file."""
    try:
        yield
    except READ_ERRORS as error:
        raise DataError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def count_lines(text: str) -> int:
    """Return the number of line breaks in ``text``: LF, CR or CRLF."""
    count = text.count("\n")
    if "\r" in text:
        count += text.count("\r") - text.count("\r\n")
    return count


def find_last_line_start(text: str) -> int:
    """Return the index after the last line break in ``text``, or 0."""
    start = text.rfind("\n") + 1
    return max(start, text.rfind("\r", start) + 1)


class TextChunk(NamedTuple):
    """A substring of a file, and the 1-based number of the line on which it starts."""

    text: str
    first_line: int


@dataclass(frozen=True, eq=False, repr=False)
class TextFile:
    """A text file at ``path``, which messages call ``name``. It holds no open handle, so it can be pickled."""

    name: str
    path: Path
    encoding: str = "utf-8"

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open the decoded text, without newline translation."""
        try:
            "".encode(self.encoding)
        except LookupError:
            raise OptionError(f"Unknown encoding {self.encoding!r}. Common ones are cp1252 and utf-16.") from None
        codec = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        try:
            with translate_read_errors(self.name), ExitStack() as stack:
                yield stack.enter_context(io.TextIOWrapper(self.open_binary(stack), codec, newline=""))
        except UnicodeError:
            raise DataError(
                f"{self.name} is not {self.encoding} text. Set its encoding, such as "
                f"{format_option('encoding', 'cp1252')} or {format_option('encoding', 'utf-16')}."
            ) from None

    def is_utf8(self) -> bool:
        """Return whether the whole file is UTF-8 without NUL bytes, which would indicate UTF-16."""
        decoder = codecs.getincrementaldecoder("utf-8")()
        with translate_read_errors(self.name), ExitStack() as stack, suppress(UnicodeError):
            blocks = iter(partial(self.open_binary(stack).read, 2**20), b"")
            return not any("\0" in decoder.decode(block) for block in blocks) and not decoder.decode(b"", final=True)
        return False

    def open_binary(self, stack: ExitStack) -> IO[bytes]:
        """Open the decompressed bytes. ``stack`` closes the underlying file."""
        file = stack.enter_context(self.path.open("rb"))
        magic = file.peek(10)
        if magic.startswith(GZIP_MAGIC):
            return cast(IO[bytes], gzip.open(file))
        if magic.startswith(BZIP2_MAGIC) and magic[4:10] == BZIP2_BLOCK_MAGIC:
            return bz2.open(file)
        if magic.startswith(XZ_MAGIC):
            return lzma.open(file)
        if magic.startswith(ZSTD_MAGIC):
            return cast(IO[bytes], pa.CompressedInputStream(file, "zstd"))
        if magic.startswith(ZIP_MAGIC):
            return self._open_only_member(stack.enter_context(zipfile.ZipFile(file)))
        return file

    def _open_only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        """Open the single data file of a ZIP ``archive``."""
        if "schuss.json" in archive.namelist():
            raise DataError(
                f"{self.name} is a model, not data. To train a model further, name it with {format_option('update')}."
            )
        members = [item for item in archive.infolist() if not (item.is_dir() or item.filename.startswith("__MACOSX"))]
        if len(members) != 1 or members[0].flag_bits & ZIP_ENCRYPTED_FLAG:
            raise DataError(f"{self.name} must hold exactly one file, without a password. Unpack it first.")
        return archive.open(members[0])

    def read_line(self, stream: TextIO, consumed_length: int = 0) -> str:
        """Read the rest of a line, of which ``consumed_length`` characters were already read."""
        line = stream.readline(MAX_ROW_BYTES + 1)
        if consumed_length + len(line.encode()) > MAX_ROW_BYTES:
            raise DataError(f"{self.name} has a row of more than {MAX_ROW_BYTES:,} bytes, which is the limit.")
        return line

    def read_chunk(self, stream: TextIO, min_length: int) -> str:
        """Read at least ``min_length`` characters, up to the end of a line. Return fewer at the end of the file."""
        segments = []
        remaining_length = min_length
        while remaining_length > 0 and (segment := stream.read(min(remaining_length, MAX_ROW_BYTES))):
            segments.append(segment)
            segments.append(self.read_line(stream, len(segment) - find_last_line_start(segment)))
            remaining_length -= len(segment)
        return "".join(segments)

    def iter_chunks(self, min_length: int) -> Iterator[TextChunk]:
        """Yield the whole file in chunks of whole lines."""
        with self.open() as stream:
            first_line = 1
            while text := self.read_chunk(stream, min_length):
                yield TextChunk(text, first_line)
                first_line += count_lines(text)

    def read_excerpt(self, start: int, length: int) -> TextChunk:
        """Read ``length`` characters from the character offset ``start``. This rereads all text before it."""
        with self.open() as stream:
            first_line = 1
            last_character = ""  # a CRLF may straddle two reads
            while start > 0 and (skipped := stream.read(min(start, MAX_ROW_BYTES))):
                first_line += count_lines(last_character + skipped) - count_lines(last_character)
                last_character = skipped[-1]
                start -= len(skipped)
            return TextChunk(stream.read(length), first_line)

    def describe_line(self, line_number: int) -> str:
        """Describe the location of the line with this 1-based number."""
        return f"line {line_number} of {self.name}"

    def locate_record(self, first_line: int, row_index: int) -> str:
        """Locate a row of the chunk at ``first_line``, where each line but blanks and ``#`` comments is one row."""
        with self.open() as stream:
            lines = itertools.islice(enumerate(stream, 1), first_line - 1, None)
            line_numbers = (number for number, line in lines if line.partition("#")[0].strip())
            line_number = next(itertools.islice(line_numbers, row_index, None), first_line)
        return self.describe_line(line_number)
