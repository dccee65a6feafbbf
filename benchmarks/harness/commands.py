"""Commands run as subprocesses."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

SCHUSS_COMMAND = (sys.executable, "-m", "schuss")


def build_environment(**variables: str) -> dict[str, str]:
    """Return the current environment plus ``variables``, with bytecode caching enabled for the warm-up run."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | variables


def run_command(*command: object, **variables: str) -> str:
    """Run ``command`` with the environment ``variables`` and return its standard output. Exit if it fails."""
    process = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=build_environment(**variables)
    )
    if process.returncode:
        sys.exit(f"{command} failed with exit status {process.returncode}:\n{process.stderr}")
    return process.stdout


def measure_training(*arguments: object) -> tuple[float, float, dict[str, Any]]:
    """Run ``schuss train``; return its seconds, its peak resident megabytes, sampled every 5 ms, and its summary."""
    import psutil

    command = [*SCHUSS_COMMAND, "train", *map(str, arguments), "--json"]
    peak_bytes = 0
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output, psutil.Popen(command, stdout=output, env=build_environment()) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.005)
        seconds = time.perf_counter() - start
        output.seek(0)
        return seconds, peak_bytes / 1e6, json.load(output)
