"""Peak memory of a call."""

import os
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from typing import Any

# Samples the RSS of a process until stdin closes. A thread could not sample while a peer holds the GIL.
RSS_SAMPLER_SCRIPT = """
import sys, threading, time, psutil
stdin_reader = threading.Thread(target=sys.stdin.read)
stdin_reader.start()
process = psutil.Process(int(sys.argv[1]))
initial_rss = peak_rss = process.memory_info().rss
print(flush=True)
while stdin_reader.is_alive():
    peak_rss = max(peak_rss, process.memory_info().rss)
    time.sleep(0.001)
print(peak_rss - initial_rss)
"""


def measure_peak_megabytes(call: Callable[[], Any]) -> float:
    """Return the peak memory of ``call``, which must be warmed up, excluding its input.

    The result is the larger of the increase in resident memory, which covers compiled libraries, and the traced
    allocations, which cover reused pages.
    """
    command = [sys.executable, "-c", RSS_SAMPLER_SCRIPT, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sampler:
        sampler.stdout.readline()
        tracemalloc.start()
        try:
            call()
            _, traced_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        sampler_output, _ = sampler.communicate()
        return max(traced_bytes, int(sampler_output)) / 1e6
