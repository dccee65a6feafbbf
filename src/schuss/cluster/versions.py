"""Check that all processes of a cluster run the same versions of Python and schuss."""

import sys

from distributed import Client

import schuss
from schuss.errors import ResourceError

type Versions = dict[str, str]


def get_versions() -> Versions:
    """Return this process's versions. Functions are sent as bytecode, which changes with each minor Python version."""
    return {"Python": f"{sys.version_info.major}.{sys.version_info.minor}", "schuss": schuss.__version__}


def check_version(process_name: str, package: str, actual: str | None, expected: str) -> None:
    """Raise `ResourceError` unless the ``actual`` version of ``package`` is the ``expected`` one. None means absent."""
    if actual != expected:
        status = f"lacks {package}" if actual is None else f"has {package} {actual}"
        raise ResourceError(
            f"{process_name} {status}, but this process has {expected}. Install the same version everywhere."
        )


def check_cluster_versions(client: Client) -> None:
    """Check the scheduler and the current workers.

    Python is checked first, through Dask's own query, since bytecode of another version can crash a process.
    """

    def get_schuss_version() -> str | None:  # a local function is pickled by value, so it runs where schuss is absent
        try:
            return str(__import__("schuss").__version__)
        except ImportError:
            return None

    expected = get_versions()
    reports = client.get_versions()
    worker_reports = {f"The worker {address}": report for address, report in reports["workers"].items()}
    for process_name, report in ({"The scheduler": reports["scheduler"]} | worker_reports).items():
        minor_version = ".".join(report["host"]["python"].split(".")[:2])
        check_version(process_name, "Python", minor_version, expected["Python"])
    check_version("The scheduler", "schuss", client.run_on_scheduler(get_schuss_version), expected["schuss"])
    worker_versions = client.run(get_schuss_version, workers=list(reports["workers"]), on_error="ignore")
    for address, version in worker_versions.items():
        check_version(f"The worker {address}", "schuss", version, expected["schuss"])
