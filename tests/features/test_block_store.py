"""Data larger than the memory budget, and input past the limits."""

import errno
import io
import os
import subprocess
import sys
import tempfile
import tracemalloc
import zipfile
from contextlib import ExitStack

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import sparse

from schuss.data import block_store, limits, spill_files
from schuss.data.blocks import Block
from schuss.errors import DataError, ResourceError
from schuss.features.datasets import open_training_data
from schuss.features.matrices import as_matrix
from schuss.options import Settings

SMALL_BUDGET = Settings.parse({"memory": "1MB"})


@pytest.fixture(scope="module")
def sorted_file(tmp_path_factory):
    """Rows in order of label. The later ones are longer, as those of one class may be."""
    rng = np.random.default_rng(0)
    row_count = 30_000
    path = tmp_path_factory.mktemp("cache") / "sorted.csv"
    y = np.arange(row_count) >= row_count // 2
    frame = pd.DataFrame(
        {"row number": np.arange(row_count), "c": rng.choice(list("abcdefghijklmnopqrst"), row_count), "y": y}
    )
    frame.assign(x=rng.normal(size=row_count) * y, w=rng.integers(1, 4, row_count)).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("ignore", [[], ["c"]], ids=["sparse", "dense"])
def test_disk_source_holds_the_same_rows_as_memory(encode, sorted_file, ignore):
    options = {"numeric": ["row number"], "ignore": ignore, "weight": "w"}
    expected = encode(sorted_file, **options)
    cached = encode(sorted_file, memory="1MB", **options)
    order = np.argsort(cached.X[:, 0])
    cached._replace(X=cached.X[order], y=cached.y[order]).assert_same(expected)
    encode(sorted_file, memory="1MB", shuffle=False, **options).assert_same(expected)


def test_each_block_is_a_small_sample_of_a_sorted_file(sorted_file):
    with open_training_data(sorted_file, "y", SMALL_BUDGET, "auto") as (_, source):
        assert not source.is_resident
        assert len(source.block_sizes) > 10
        for block in map(source.load_block, range(len(source.block_sizes))):
            assert block.target.mean() == pytest.approx(0.5, abs=0.05)
            assert block.entry_count * 12 < 1e6 / 8


def test_batches_are_scattered_in_rotation_over_many_blocks(sorted_file, monkeypatch):
    monkeypatch.setattr(block_store, "MAX_BLOCKS_PER_BATCH", 8)
    with open_training_data(sorted_file, "y", SMALL_BUDGET, "auto") as (_, source):
        assert len(source.block_sizes) > 8
        assert sum(source.block_sizes) == 30_000
        assert all(0.2 < source.load_block(index).target.mean() < 0.8 for index in range(len(source.block_sizes)))


def test_spool_keeps_order_and_closes_consumed_segments(monkeypatch):
    monkeypatch.setattr(spill_files, "MIN_SEGMENT_BYTES", 2000)
    with ExitStack() as stack:
        spool = spill_files.Spool(1000, stack)
        for number in range(2000):
            spool.add_batch(np.full(50, number))
        assert 10 < len(spool.segments) < 60
        assert [batch[0] for batch in spool.iter_batches()] == list(range(2000))
        closed = [
            (batch[0], sum(segment.closed for segment in spool.segments)) for batch in spool.iter_batches(consume=True)
        ]
        assert [number for number, _ in closed] == list(range(2000))
        assert closed[-1][1] == len(spool.segments) - 1


@pytest.mark.parametrize("start", [0, 7])
def test_take_rows_through_scipy_matches_dense_indexing(start, monkeypatch):
    monkeypatch.setattr("schuss.data.blocks.MIN_SCIPY_ENTRY_COUNT", 0)
    X = sparse.random(60, 9, 0.3, "csr", random_state=0)
    rows = np.array([5, 0, 31, 5, 12])
    selected = Block(as_matrix(X), np.arange(60.0)).slice_rows(start, 50).take_rows(rows)
    np.testing.assert_array_equal(
        sparse.csr_array(selected.X[:3], selected.X.shape).toarray(), X.toarray()[rows + start]
    )
    assert selected.target.tolist() == (rows + start).tolist()
    assert selected.X.indices.dtype == X.indices.dtype


@pytest.mark.parametrize("memory", [None, "1MB"])
@pytest.mark.parametrize("last_file", ["float32", "float64", "missing"])
def test_float32_storage_is_used_only_if_lossless(encode, tmp_path, last_file, memory):
    rng = np.random.default_rng(0)
    frames = [pd.DataFrame(rng.normal(size=(20_000, 3)), columns=["a", "order_id", "y"]) for _ in range(2)]
    frames = [frames[0].astype("float32"), frames[1].astype(float if last_file == "float64" else "float32")]
    if last_file == "missing":
        frames[1].loc[19_999, "a"] = np.nan
    for number, frame in enumerate(frames):
        frame.assign(flag=frame.y > 0).to_parquet(tmp_path / f"{number}.parquet")
    expected = pd.concat([frame.astype(float) for frame in frames]).assign(flag=lambda frame: frame.y > 0)
    encoded = encode(str(tmp_path / "*.parquet"), memory=memory, shuffle=False)
    encoded.assert_same(encode(expected))
    assert encoded.X.dtype == (np.float32 if last_file == "float32" else np.float64)
    assert encoded.y.dtype == np.float64


def test_the_budget_bounds_memory(write):
    path = write("a,b,c,y\n" + "1,2,3,0\n4,5,6,1\n" * 500_000)
    tracemalloc.start()
    with open_training_data(path, "y", Settings.parse({"memory": "8MB"}), "auto") as (_, source):
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(source.block_sizes) * 32 == 32e6
    assert peak < 8e6


def test_spill_file_is_anonymous_and_closed_after_an_error(sorted_file, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt), open_training_data(sorted_file, "y", SMALL_BUDGET, "auto") as (_, source):
        raise KeyboardInterrupt
    assert source.file.closed
    assert list(tmp_path.iterdir()) == []


def test_full_disk_raises_resource_error(encode, sorted_file, monkeypatch):
    class FullDisk(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: FullDisk())
    with pytest.raises(ResourceError, match=r"the disk is full.*TMPDIR"):
        encode(sorted_file, memory="1MB")


def build_workbook_bomb():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("[Content_Types].xml", "")
        archive.filelist[0].file_size = limits.MAX_SHEET_BYTES + 1
    return buffer.getvalue()


def build_oversized_sheet():
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "y"
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


OVERSIZED_INPUTS = {
    "sheet": build_oversized_sheet,
    "columns": lambda: "y" + ",x" * limits.MAX_COLUMNS + "\n" + "1," * limits.MAX_COLUMNS + "1\n",
    "keys": lambda: "{" + ",".join(f'"k{index}":1' for index in range(limits.MAX_COLUMNS + 1)) + "}\n",
    "row": lambda: "x,y\n" + "1,2\n" * 30_000 + "a" * limits.MAX_ROW_BYTES + ",3\n",
    "quoted row": lambda: 'x,y\n1,2\n"' + ("a" * 999 + "\n") * (limits.MAX_ROW_BYTES // 999) + '",3\n',
    "classes": lambda: "x,y\n" + "".join(f"1,c{index}\n" for index in range(limits.MAX_CLASSES + 1)),
    "workbook": build_workbook_bomb,
    "index": lambda: f"1 1:1\n0 {limits.MAX_INDEX + 1}:1\n",
}

# RLIMIT_DATA counts the memory that a process may write to, and not the address space that allocators only reserve.
MEMORY_CAPPED_SCRIPT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from schuss.cli import run_command
for path in sys.argv[1:]:
    run_command(["train", path, "--threads", "2", *([] if path == "index" else ["--target", "y"])])
"""


def test_input_past_each_limit_is_rejected_under_a_memory_cap(write, tmp_path):
    pytest.importorskip("resource")
    for case, content in OVERSIZED_INPUTS.items():
        write(content(), case)
    # Every thread's stack counts against the cap, so their number must not follow the machine's.
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", MEMORY_CAPPED_SCRIPT, *OVERSIZED_INPUTS]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    messages = dict(zip(OVERSIZED_INPUTS, result.stderr.splitlines(), strict=True))
    assert all("limit" in message for message in messages.values()), messages


@pytest.mark.parametrize("case", OVERSIZED_INPUTS)
def test_input_past_a_limit_is_a_data_error(encode, write, case):
    with pytest.raises(DataError, match="limit"):
        encode(write(OVERSIZED_INPUTS[case]()), None if case == "index" else "y")


def test_buffers_grow_when_later_rows_are_longer():
    expected = sparse.csr_array(np.tril(np.arange(1.0, 10_001).reshape(100, 100)))
    block = Block(as_matrix(expected), np.arange(100.0))
    with ExitStack() as stack:
        stored = block_store.store_blocks(
            (block.slice_rows(index, index + 7) for index in range(0, 100, 7)), 100, Settings(), stack
        ).load_block(0)
    np.testing.assert_array_equal(sparse.csr_array(stored.X[:3], stored.X.shape).toarray(), expected.toarray())
    np.testing.assert_array_equal(stored.target, block.target)
