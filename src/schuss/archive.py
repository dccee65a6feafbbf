"""The container of models and checkpoints: a JSON record and named arrays in one checksummed npz archive.

The archive's comment, which ends the file, is the SHA-256 of every byte before it. Reading runs no code from the file.
"""

import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from schuss.errors import ModelFileError

FilePath = str | os.PathLike[str]

FORMAT_VERSION = 2
MAX_BYTES = 4 * 2**30
MAX_RECORD_BYTES = 128 * 2**20
RECORD_ENTRY = "schuss.json"
CHECKSUM_BYTES = 64
NPY_HEADER_BYTES = 128
MAX_TEMPORARY_STEM_LENGTH = 40
MAX_BUFFER_BYTES = 2**21  # a larger archive is assembled in a temporary file

# Deflating shrinks the mostly zero coefficients of hashed columns. On other floats it only costs time.
MIN_DEFLATED_RECORD_BYTES = 4000
MIN_DEFLATED_ARRAY_SIZE = 1000
MAX_DEFLATED_ARRAY_DENSITY = 1 / 8

# The headers that `write_archive` produces. NumPy's reader evaluates a header as Python, which takes longer than
# loading the rest of a small model.
NPY_HEADER = re.compile(
    rb"(?s)\x93NUMPY\x01\x00..\{'descr': '([<>|][biuf]\d+)', 'fortran_order': False, 'shape': \(([\d, ]*)\), \} *\n"
)


@contextmanager
def write_atomically(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that replaces ``path`` only once it is complete and flushed to the disk."""
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe must be written, not replaced
        with open(path, "wb") as file:
            yield file
        return
    final_path = Path(path).resolve()
    temporary_path = final_path.with_name(f".{final_path.name[:MAX_TEMPORARY_STEM_LENGTH]}.{os.urandom(6).hex()}.part")
    try:
        with open(temporary_path, "xb") as file:
            if final_path.exists():
                shutil.copymode(final_path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, final_path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):  # report the caller's path
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_archive(path: FilePath, kind: str, record: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> None:
    """Save a record and arrays atomically. ``kind`` says what they are, such as ``"model"``."""
    header = {"kind": kind, "version": FORMAT_VERSION, "record": record}
    text = json.dumps(header, default=lambda value: value.tolist()).encode()
    _check_size(path, len(text), len(text) + sum(array.nbytes + NPY_HEADER_BYTES for array in arrays.values()))
    with tempfile.SpooledTemporaryFile(MAX_BUFFER_BYTES) as buffer:
        with zipfile.ZipFile(buffer, "w", compresslevel=1) as archive:
            archive.comment = bytes(CHECKSUM_BYTES)
            method = zipfile.ZIP_DEFLATED if len(text) > MIN_DEFLATED_RECORD_BYTES else zipfile.ZIP_STORED
            archive.writestr(zipfile.ZipInfo(RECORD_ENTRY), text, method, compresslevel=1)
            for name, array in arrays.items():
                _write_array(archive, f"{name}.npy", np.asarray(array, order="C"))
        buffer.truncate(buffer.tell() - CHECKSUM_BYTES)
        buffer.seek(0)
        digest = hashlib.sha256()
        with write_atomically(path) as file:
            while chunk := buffer.read(MAX_BUFFER_BYTES):
                digest.update(chunk)
                file.write(chunk)
            file.write(digest.hexdigest().encode())


def _write_array(archive: zipfile.ZipFile, name: str, array: NDArray[Any]) -> None:
    """Add a C-ordered ``array`` as the npy entry ``name``, without copying it."""
    archive.compression = zipfile.ZIP_DEFLATED if _is_compressible(array) else zipfile.ZIP_STORED
    with archive.open(name, "w", force_zip64=array.nbytes > MAX_BYTES // 4) as entry:
        npy.write_array_header_1_0(entry, npy.header_data_from_array_1_0(array))
        entry.write(array.reshape(-1).view(np.uint8).data)


def read_archive(path: FilePath, kind: str) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the record and arrays that `write_archive` saved, or raise `ModelFileError`."""
    with open(path, "rb") as file:
        _check_size(path, 0, os.fstat(file.fileno()).st_size)
        # The record is the first entry, so a large data file is rejected without being read.
        if RECORD_ENTRY.encode() not in file.peek():
            raise ModelFileError(f"{path} is not a schuss {kind} file.")
        content = file.read()
    with translate_parse_errors(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
        record_entry, *entries = archive.infolist()
        _check_size(path, record_entry.file_size, sum(entry.file_size for entry in archive.infolist()))
        header = json.loads(_read_entry(archive, record_entry))
        if header["version"] > FORMAT_VERSION:
            raise ModelFileError(
                f"{path} has format version {header['version']}, and this schuss reads up to {FORMAT_VERSION}. "
                "It was written by a newer schuss: upgrade to read it."
            )
        if _compute_checksum(memoryview(content)[:-CHECKSUM_BYTES]) != content[-CHECKSUM_BYTES:]:
            raise ValueError("its checksum does not match")
        if header["kind"] != kind:
            raise ModelFileError(f"{path} holds a {header['kind']}, not a {kind}.")
        arrays = {entry.filename.removesuffix(".npy"): _parse_array(_read_entry(archive, entry)) for entry in entries}
        return dict(header["record"]), arrays


@contextmanager
def translate_parse_errors(path: FilePath) -> Iterator[None]:
    """Convert any exception from parsing the file ``path`` to `ModelFileError`."""
    try:
        yield
    except ModelFileError:
        raise
    except Exception as error:  # zipfile, zlib, json and NumPy raise a dozen unrelated types on damaged bytes
        raise ModelFileError(f"{path} is damaged: it was truncated or altered ({error}).") from error


def _is_compressible(array: NDArray[Any]) -> bool:
    """Return whether ``array`` is large and mostly zero."""
    is_large = array.size > MIN_DEFLATED_ARRAY_SIZE
    return is_large and int(np.count_nonzero(array)) < array.size * MAX_DEFLATED_ARRAY_DENSITY


def _compute_checksum(body: memoryview) -> bytes:
    """Return the SHA-256 of ``body`` as `CHECKSUM_BYTES` hexadecimal digits."""
    return hashlib.sha256(body).hexdigest().encode()


def _check_size(path: FilePath, record_bytes: int, total_bytes: int) -> None:
    """Raise `ModelFileError` if an uncompressed size exceeds its limit."""
    for subject, size, limit in (("its record", record_bytes, MAX_RECORD_BYTES), ("it", total_bytes, MAX_BYTES)):
        if size > limit:
            raise ModelFileError(
                f"{path} is too large: uncompressed, {subject} takes {size:,} bytes; the limit is {limit:,}."
            )


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    """Return an entry, inflating at most its declared size. Other compression methods cannot be bounded."""
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("unknown compression")
    with archive.open(entry) as file:
        return file.read(entry.file_size)


def _parse_array(content: bytes) -> NDArray[Any]:
    """Return the array in an npy entry. Unlike `numpy.load`, never allocate the size that the header claims."""
    header = NPY_HEADER.match(content)
    if header is None:
        raise ValueError("an array does not hold numbers in C order")
    dtype = np.dtype(header[1].decode())
    shape = [int(size) for size in re.findall(rb"\d+", header[2])]
    return np.frombuffer(content, dtype, offset=header.end()).reshape(shape).astype(dtype.newbyteorder("="))
