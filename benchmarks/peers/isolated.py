"""Snap ML and Cyanure, run by a second Python interpreter, since they have no wheels after Python 3.12.

That interpreter runs this module as a server. The server measures time and peak memory, so the transfer of the data
is not counted.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from benchmarks.harness.memory import measure_peak_megabytes
from benchmarks.harness.timing import Timing, time_call, wait_for_idle_threads

server: subprocess.Popen[bytes] | None = None


@contextlib.contextmanager
def start_server(python: Path | None) -> Iterator[None]:
    """Serve `IsolatedFit` with the interpreter ``python``. If it is None, `server` stays None."""
    global server
    if python is None:
        print("Skipping Snap ML and Cyanure: --peer-python is not set.\n")
        yield
        return
    command = [python.absolute(), "-m", __name__]
    project_directory = Path(__file__).parents[2]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=project_directory) as server:
        yield
    server = None


class IsolatedFit(NamedTuple):
    """A peer's ``fit(X, budget)``, which returns the `Timing` that the server measured."""

    library: str
    y: Any
    options: dict[str, Any]

    def __call__(self, X: Any, budget: int) -> Timing:
        return Timing(*self._send_request("seconds", X, budget))

    def measure_peak_megabytes(self, X: Any, budget: int) -> float:
        """Return the peak memory of the fit in the server process."""
        return self._send_request("megabytes", X, budget)

    def _send_request(self, metric: str, X: Any, budget: int) -> Any:
        """Run the fit on the server, and return its response for ``metric``: "seconds" or "megabytes"."""
        pickle.dump((metric, self.library, X, self.y, budget, self.options), server.stdin, protocol=5)
        server.stdin.flush()
        return pickle.load(server.stdout)


def fit_cyanure(X: Any, y: Any, budget: int, options: dict[str, Any]) -> SimpleNamespace:
    """Fit Cyanure for at most ``budget`` iterations, by default without computing intermediate duality gaps."""
    from cyanure.estimators import Classifier

    options = {"duality_gap_interval": budget + 1, **options}
    model = Classifier(max_iter=budget, verbose=False, safe=False, **options).fit(X, y)
    return SimpleNamespace(coef_=model.coef_.T, intercept_=model.intercept_)


def fit_snapml(X: Any, y: Any, budget: int, options: dict[str, Any]) -> SimpleNamespace:
    """Fit Snap ML for at most ``budget`` iterations."""
    from snapml import LogisticRegression

    model = LogisticRegression(max_iter=budget, fit_intercept=True, random_state=0, **options).fit(X, y)
    return SimpleNamespace(coef_=model.coef_, intercept_=model.intercept_)


def serve_requests() -> None:
    """Respond to each pickled request on standard input, until it closes."""
    response_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirects the peers' output, which would corrupt the responses
    import cyanure.estimators  # noqa: F401 - imported before any fit is timed
    import snapml  # noqa: F401

    warnings.filterwarnings("ignore", module="cyanure|snapml|sklearn")  # the iteration limits are deliberate
    fit_functions = {"cyanure": fit_cyanure, "snapml": fit_snapml}
    while sys.stdin.buffer.peek():
        metric, library, X, y, budget, options = pickle.load(sys.stdin.buffer)
        call = partial(fit_functions[library], X, y, budget, options)
        response = measure_peak_megabytes(call) if metric == "megabytes" else tuple(time_call(call))
        wait_for_idle_threads()
        pickle.dump(response, response_stream, protocol=5)
        response_stream.flush()


if __name__ == "__main__":
    serve_requests()
