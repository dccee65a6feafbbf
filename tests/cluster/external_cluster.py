"""A scheduler and workers that are started from the command line, as a user's would be, on 127.0.0.1."""

import contextlib
import json
import os
import subprocess
import sys
import time

LOOPBACK_ARGUMENTS = [
    "--host",
    "127.0.0.1",
    "--protocol",
    "tcp",
    "--no-dashboard",
    "--dashboard-address",
    "127.0.0.1:0",
]
NO_HTTP_ROUTES = {"DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "[]", "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]"}


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class ExternalCluster(contextlib.ExitStack):
    """Starts a scheduler without workers. Leaving the context kills the processes that it started."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        scheduler_file = directory / "scheduler.json"
        self.scheduler = self.start_process("scheduler", "--port", "0", "--scheduler-file", scheduler_file)
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        self.address = json.loads(scheduler_file.read_text())["address"]

    def start_process(self, *arguments):
        command_line = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK_ARGUMENTS]
        environment = os.environ | NO_HTTP_ROUTES | {"DASK_TEMPORARY_DIRECTORY": str(self.directory)}
        process = self.enter_context(subprocess.Popen(command_line, env=environment, stderr=subprocess.DEVNULL))
        self.callback(process.kill)
        return process

    def add_worker(self, client):
        worker = self.start_process("worker", self.address, "--nthreads", 1, "--no-nanny")
        wait_until(lambda: worker.pid in client.run(os.getpid, on_error="ignore").values())
