"""Fixtures that every test may use."""

import io
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from encoding_fixtures import column_file, encode, write  # noqa: F401

ROOT = Path(__file__).resolve().parent.parent


class CommandResult(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public data sets beside the checkout. Skips the test where it is absent."""
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip(f"the public data sets are not in {directory}")
    return directory


@pytest.fixture(scope="session")
def houses():
    """The path of the generated example table; its target is ``price``."""
    return ROOT / "examples" / "houses.csv"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """``command("train", path, "--target", "y")`` runs schuss inside this process, in ``tmp_path``."""
    from schuss.cli import run_command

    monkeypatch.chdir(tmp_path)

    def run_in_process(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        returncode = run_command([str(argument) for argument in arguments])
        return CommandResult(returncode, *capsys.readouterr())

    return run_in_process


@pytest.fixture
def process(tmp_path):
    """Like ``command``, but in a subprocess, which costs about a second."""

    def run_in_subprocess(*arguments, stdin=""):
        argv = [sys.executable, "-m", "schuss", *map(str, arguments)]
        result = subprocess.run(argv, input=stdin, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=120)
        return CommandResult(result.returncode, result.stdout, result.stderr)

    return run_in_subprocess


@pytest.fixture(autouse=True, scope="session")
def restore_sigint_handler():
    """Let the Ctrl-C tests work in a background job, which inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
