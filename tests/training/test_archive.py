"""The checksummed npz container of models and checkpoints."""

import io
import json
import os
import stat
import tracemalloc
import zipfile

import numpy as np
import pytest

from schuss import ModelFileError, archive

ARRAYS = {
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "empty": np.zeros((3, 0), np.float32),
    "scalar": np.array(7),
    "mostly zeros": np.eye(1, 2000)[0],
    "big-endian": np.array([1.5, np.nan], ">f8"),
}


@pytest.fixture
def path(tmp_path):
    archive.write_archive(tmp_path / "a.schuss", "model", {"name": "é\n", "count": np.int64(3)}, ARRAYS)
    return tmp_path / "a.schuss"


def write_raw_archive(path, entries, method=zipfile.ZIP_DEFLATED):
    """Write a file with a valid checksum and arbitrary ``entries``."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as file:
        file.comment = bytes(archive.CHECKSUM_BYTES)
        file.writestr(archive.RECORD_ENTRY, json.dumps({"kind": "model", "version": 1, "record": {}}))
        for name, content in entries.items():
            file.writestr(name, content)
    body = buffer.getbuffer()[: -archive.CHECKSUM_BYTES]
    path.write_bytes(bytes(body) + archive._compute_checksum(body))


def test_round_trip_preserves_record_and_arrays(path):
    record, arrays = archive.read_archive(path, "model")
    assert record == {"name": "é\n", "count": 3}
    assert list(arrays) == list(ARRAYS)
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, ARRAYS[name])
        assert (array.shape, array.itemsize) == (ARRAYS[name].shape, ARRAYS[name].itemsize)
        assert (array.flags.carray, array.dtype.isnative) == (True, True)


def test_numpy_alone_can_read_the_file(path):
    with np.load(path, allow_pickle=False) as file:
        np.testing.assert_array_equal(file["fortran"], ARRAYS["fortran"])
        assert json.loads(file["schuss.json"])["version"] == archive.FORMAT_VERSION


def test_any_bit_flip_or_truncation_is_rejected(path):
    original = path.read_bytes()
    flipped = [original[:i] + bytes([byte ^ 1 << i % 8]) + original[i + 1 :] for i, byte in enumerate(original)]
    truncated = [original[:length] for length in range(len(original))]
    for content in [*flipped, *truncated, original + b"\n"]:
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match=r"a\.schuss"):
            archive.read_archive(path, "model")


def test_newer_format_asks_for_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", archive.FORMAT_VERSION + 1)
        archive.write_archive(path, "model", {}, {})
    with pytest.raises(ModelFileError, match="newer schuss"):
        archive.read_archive(path, "model")


def test_wrong_file_kind_is_named(path, houses):
    with pytest.raises(ModelFileError, match="holds a model, not a checkpoint"):
        archive.read_archive(path, "checkpoint")
    with pytest.raises(ModelFileError, match="not a schuss model file"):
        archive.read_archive(houses, "model")


def test_pickled_array_is_never_executed(path, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    entry = io.BytesIO()
    np.save(entry, np.array([PicklePayload()]))
    write_raw_archive(path, {"coef.npy": entry.getvalue()})
    with pytest.raises(ModelFileError):
        archive.read_archive(path, "model")
    assert not (tmp_path / "executed").exists()


def test_excessive_or_false_sizes_are_rejected_without_allocation(path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 2**20)
    oversized_header = io.BytesIO()
    np.lib.format.write_array_header_1_0(oversized_header, {"descr": "<f8", "fortran_order": False, "shape": (2**27,)})
    for content, method, message in [
        (bytes(2**23), zipfile.ZIP_DEFLATED, "the limit is 1,048,576"),
        (oversized_header.getvalue(), zipfile.ZIP_DEFLATED, "damaged"),
        (bytes(100), zipfile.ZIP_BZIP2, "unknown compression"),
    ]:
        write_raw_archive(path, {"coef.npy": content}, method)
        tracemalloc.start()
        with pytest.raises(ModelFileError, match=message):
            archive.read_archive(path, "model")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**20
    with pytest.raises(ModelFileError, match="too large"):
        archive.write_archive(path, "model", {}, {"coef": np.zeros(2**18)})


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_failed_write_preserves_old_file_and_removes_temporary(path, monkeypatch, failure):
    def raise_failure(_):
        raise failure

    original = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(type(failure)):
        archive.write_archive(path, "model", {}, {})
    assert path.read_bytes() == original
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs modes and symbolic links")
def test_overwrite_preserves_mode_and_follows_symlink(path):
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    archive.write_archive(link, "model", {"new": True}, {})
    assert link.is_symlink()
    assert archive.read_archive(path, "model")[0] == {"new": True}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_missing_directory_error_names_requested_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.b\.schuss"):
        archive.write_archive(tmp_path / "absent" / "b.schuss", "model", {}, {})
