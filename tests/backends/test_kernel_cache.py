"""A corrupt or unwritable kernel cache costs a compilation, and stale machine code is never loaded."""

import errno
import os
import subprocess
import sys

import llvmlite
import numba
import numpy as np
import pytest

import schuss
from schuss.backends import cache_files
from schuss.backends.cpu import kernel_cache
from schuss.backends.cpu.compilation import compile_callback, compile_kernel

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[:1000] + bytes(len(content) - 2000) + content[-1000:],
    "one_bit": lambda content: content[:-500] + bytes([content[-500] ^ 1]) + content[-499:],
}


def double_value(value):
    return 2 * value


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def is_loaded_from_cache(argument=21):
    """Call a new dispatcher of the kernel, check its result, and return whether it needed no compilation."""
    dispatcher = compile_kernel(double_value)
    assert dispatcher(argument) == 2 * argument
    return bool(dispatcher.stats.cache_hits)


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_intact_entries_are_loaded_for_each_signature():
    assert [is_loaded_from_cache(argument) for argument in (21, 0.5, 21, 0.5)] == [False, False, True, True]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_recompiled_and_replaced(cache_directory, corruption):
    is_loaded_from_cache()
    (path,) = list_files(cache_directory)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert not is_loaded_from_cache()
    assert is_loaded_from_cache()


def test_corrupt_callback_is_recompiled(cache_directory):
    signature = numba.float64(numba.float64)
    compile_callback(double_value, signature, "", cache=True)
    (path,) = list_files(cache_directory)
    path.write_bytes(CORRUPTIONS["zeroed"](path.read_bytes()))
    callbacks = [compile_callback(double_value, signature, "", cache=True) for _ in range(2)]
    assert [(callback.ctypes(1.5), callback.cache_hits) for callback in callbacks] == [(3, 0), (3, 1)]


def test_full_disk_leaves_no_file_and_no_error(cache_directory, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert not is_loaded_from_cache()
    assert not list_files(cache_directory)


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
def test_training_continues_when_cache_writes_fail(cache_directory):
    script = """
import resource, schuss
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
model = schuss.train([[1], [2]], [2, 3], learning_rate=0.1, batch_size=1, epochs=1, shuffle=False, standardize=False)
print(model.coef[0])
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    process = subprocess.run([sys.executable, "-B", "-c", script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert np.isclose(float(process.stdout), 1.12)
    assert not list_files(cache_directory)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (numba, "__version__", "0.0"),
        (llvmlite, "__version__", "0.0"),
        (numba.core.codegen.JITCPUCodegen, "magic_tuple", lambda self: ("x86_64", "another processor", "")),
        (cache_files, "compute_source_digest", lambda: "other sources"),
    ],
    ids=["numba", "llvmlite", "processor", "sources"],
)
def test_entry_of_another_build_is_neither_loaded_nor_overwritten(monkeypatch, owner, name, value):
    is_loaded_from_cache()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, value)
        assert not is_loaded_from_cache()
    assert is_loaded_from_cache()


def test_source_digest_covers_every_module(tmp_path, monkeypatch):
    def write_and_digest(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return cache_files.compute_source_digest.__wrapped__()

    assert (cache_files.PACKAGE_DIRECTORY / "__init__.py").samefile(schuss.__file__)
    monkeypatch.setattr(cache_files, "PACKAGE_DIRECTORY", tmp_path)
    names = ["errors.py", "data/blocks.py", "new_package/new_subpackage/kernel.py"]
    digests = [write_and_digest(name, text) for name in names for text in ("a = 1", "a = 2")]
    assert len(set(digests)) == len(digests)
    assert write_and_digest("data/__pycache__/kernel.nbc", "machine code") == digests[-1]


def test_installed_numba_version_is_tested():
    assert numba.version_info.short in kernel_cache.TESTED_NUMBA_VERSIONS


def test_untested_numba_version_uses_standard_cache(cache_directory, monkeypatch):
    monkeypatch.setattr(kernel_cache, "TESTED_NUMBA_VERSIONS", set())
    assert [is_loaded_from_cache() for _ in range(2)] == [False, True]
    assert any(path.suffix == ".nbi" for path in list_files(cache_directory))
    monkeypatch.setattr(cache_files, "compute_source_digest", lambda: "other_sources")
    assert not is_loaded_from_cache()


def test_training_works_with_standard_cache(cache_directory):
    script = """
import schuss
from schuss.backends.cpu import kernel_cache
kernel_cache.TESTED_NUMBA_VERSIONS.clear()
model = schuss.train([[1], [2]], [2, 3], learning_rate=0.1, batch_size=1, epochs=1, shuffle=False, standardize=False)
print(model.coef[0])
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    for _ in ("compile", "load"):
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert np.isclose(float(output), 1.12)
