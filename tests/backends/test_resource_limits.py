"""Defaults follow a container's limits, and a fit leaves the BLAS thread limit to its other users."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from textbook import generate_data
from threadpoolctl import threadpool_info, threadpool_limits

import schuss

MEMORY_BYTES = 2**29
UNLIMITED_V1 = 2**63 - 4096
PRINT_DEFAULTS = """
import os, pathlib, sys
from proclimits import _cgroup
from schuss.data.block_store import get_memory_budget
from schuss.options import Settings
from schuss.parallel import count_cores

directory = pathlib.Path(sys.argv[1])
_cgroup._PROC_SELF_CGROUP = directory / "cgroup"
_cgroup._PROC_SELF_MOUNTINFO = directory / "mountinfo"
_cgroup._PROC_MEMINFO = directory / "meminfo"
_cgroup._SYS_CPU_ONLINE = directory / "online"
os.sched_getaffinity = lambda pid: range(12)
print(count_cores(), get_memory_budget(Settings()), get_memory_budget(Settings(memory="5GB")))
"""


def make_cgroup_v1(directory, memory_limit, cpu_quota):
    return {
        "cgroup": "2:memory:/job\n1:cpu,cpuacct:/job\n",
        "mountinfo": (
            f"1 0 0:1 / {directory}/memory rw - cgroup cgroup rw,memory\n"
            f"2 0 0:2 / {directory}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        ),
        "memory/job/memory.limit_in_bytes": memory_limit or UNLIMITED_V1,
        "memory/job/memory.usage_in_bytes": 1000,
        "memory/job/memory.stat": "total_inactive_file 0\ntotal_dirty 0\ntotal_writeback 0\n",
        "cpu/job/cpu.cfs_quota_us": cpu_quota or -1,
        "cpu/job/cpu.cfs_period_us": 100_000,
        "cpu/job/cpuacct.usage": 1,
    }


def make_cgroup_v2(directory, memory_limit, cpu_quota):
    return {
        "cgroup": "0::/job\n",
        "mountinfo": f"1 0 0:1 / {directory}/unified rw - cgroup2 cgroup2 rw\n",
        "unified/cgroup.controllers": "cpu memory",
        "unified/job/cgroup.controllers": "cpu memory",
        "unified/job/memory.max": memory_limit or "max",
        "unified/job/memory.current": 1000,
        "unified/job/memory.stat": "inactive_file 0\nfile_dirty 0\nfile_writeback 0\n",
        "unified/job/cpu.max": f"{cpu_quota or 'max'} 100000",
        "unified/job/cpu.stat": "usage_usec 1\n",
    }


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups belong to Linux")
@pytest.mark.parametrize("make_cgroup", [make_cgroup_v1, make_cgroup_v2])
@pytest.mark.parametrize(
    ("memory_limit", "cpu_quota", "expected_cores", "expected_budget"),
    [(MEMORY_BYTES, 250_000, 3, MEMORY_BYTES // 2), (None, 10_000, 1, 2**35), (None, None, 12, 2**35)],
)
def test_defaults_follow_the_cgroup(tmp_path, make_cgroup, memory_limit, cpu_quota, expected_cores, expected_budget):
    host = {"meminfo": f"MemTotal: {2**26} kB\n", "online": "0-15\n"}
    for name, content in (host | make_cgroup(tmp_path, memory_limit, cpu_quota)).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    output = subprocess.check_output([sys.executable, "-c", PRINT_DEFAULTS, os.fspath(tmp_path)], text=True)
    assert list(map(int, output.split())) == [expected_cores, expected_budget, 5 * 10**9]


def get_numpy_blas_threads():
    return next(library["num_threads"] for library in threadpool_info() if "numpy" in library["filepath"])


def train_model(callback=None):
    return schuss.train(*generate_data("log_loss", row_count=30_000), callback=callback)


@pytest.fixture
def three_blas_threads():
    """Set a count that differs from 1 on any machine, without keeping this thread's claim on the limit."""
    if not any("numpy" in library["filepath"] for library in threadpool_info()):
        pytest.skip("NumPy does not bundle a BLAS that threadpoolctl controls")

    def set_threads(thread_count):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpool_limits, thread_count, "blas").result()

    original_count = get_numpy_blas_threads()
    set_threads(3)
    yield
    set_threads(original_count)


@pytest.mark.usefixtures("three_blas_threads")
@pytest.mark.parametrize("fails", [False, True])
def test_limit_works_after_a_fit_on_a_live_thread(fails):
    counts_during_fit = []

    def record_threads(line):
        counts_during_fit.append(get_numpy_blas_threads())
        if fails:
            raise ZeroDivisionError

    with ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(train_model, record_threads).exception(), ZeroDivisionError) == fails
        assert set(counts_during_fit) == {1}
        assert get_numpy_blas_threads() == 3
        with threadpool_limits(1):
            assert get_numpy_blas_threads() == 1


@pytest.mark.usefixtures("three_blas_threads")
def test_fit_that_outlasts_another_threads_limit_does_not_restore_it():
    started = threading.Event()
    released = threading.Event()

    def wait_for_release(line):
        started.set()
        released.wait(60)

    with ThreadPoolExecutor(1) as pool:
        with threadpool_limits(1):
            future = pool.submit(train_model, wait_for_release)
            assert started.wait(200)
        released.set()
        future.result()
        assert get_numpy_blas_threads() == 3
