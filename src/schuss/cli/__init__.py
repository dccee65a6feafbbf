"""The ``schuss`` command.

Each subcommand is a module with ``add_arguments(parser)`` and ``run_command(arguments)``, and its docstring is its
help. All of them are imported to print the help, so they import nothing heavy until they run.
"""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

import schuss
from schuss.cli import compare, cross_validate, evaluate, export, predict, report, show, trace, train, variance
from schuss.cli.choices import format_choices
from schuss.cli.options import attach_values
from schuss.cli.output import print_notice
from schuss.errors import OptionError, SchussError, find_intended_name, format_suggestion

COMMANDS = {
    "train": train,
    "predict": predict,
    "evaluate": evaluate,
    "cross-validate": cross_validate,
    "show": show,
    "report": report,
    "export": export,
    "compare": compare,
    "variance": variance,
    "trace": trace,
}

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_SIGNAL_BASE = 128
EXIT_INTERRUPTED = EXIT_SIGNAL_BASE + signal.SIGINT
EXIT_BROKEN_PIPE = EXIT_SIGNAL_BASE + 13  # SIGPIPE, which Windows does not define

GC_THRESHOLD = 500_000
"""Importing Numba creates so many objects that the default threshold spends 0.1 s on garbage collection."""


class CommandParser(argparse.ArgumentParser):
    """A parser that raises `OptionError`, so that its errors are one line like all others."""

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:].rstrip('.')}. See '{self.prog} --help'.")

    def format_help(self) -> str:
        return super().format_help() + format_choices(self._option_string_actions)

    def check_unparsed_arguments(self, unparsed: Sequence[str]) -> None:
        """Raise `OptionError` for the first of ``unparsed``, with a suggestion if it is a misspelled flag."""
        if not unparsed:
            return
        if not unparsed[0].startswith("-"):
            self.error(f"unexpected argument {unparsed[0]!r}")
        flag = unparsed[0].partition("=")[0]
        intended_flag = find_intended_name(flag, self._option_string_actions)
        advice = f"See '{self.prog} --help'." if intended_flag is None else f"Did you mean {intended_flag!r}?"
        raise OptionError(f"Unknown option {flag!r}. {advice}")


def main() -> NoReturn:
    """Run the command line of this process, and exit."""
    gc.set_threshold(GC_THRESHOLD)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads would spin during the imports
    # SystemExit unwinds the stack, which deletes temporary files.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(EXIT_SIGNAL_BASE + signal_number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_status = EXIT_FAILURE
    # Being registered first, this runs after every other exit handler, and skips only the slow teardown of modules.
    atexit.register(lambda: os._exit(exit_status))
    try:
        exit_status = run_command(sys.argv[1:])
    except SystemExit as system_exit:
        exit_status = int(system_exit.code or 0)
    sys.exit(exit_status)


def run_command(argv: Sequence[str]) -> int:
    """Run one command line and return its exit status. Each warning or user error is one line on standard error."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_notice(f"warning: {message}")
            _dispatch_command(argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print_notice("schuss: interrupted")
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as in `schuss predict ... | head`
        return EXIT_BROKEN_PIPE
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        print_notice(f"schuss: {location}{error.strerror or error}.")
        return EXIT_FAILURE
    except MemoryError:
        print_notice("schuss: Out of memory. To stream the data from disk, train with a budget such as --memory 500MB.")
        return EXIT_FAILURE
    except SchussError as error:
        print_notice(f"schuss: {error}")
        return EXIT_USAGE if isinstance(error, OptionError) else EXIT_FAILURE
    return EXIT_SUCCESS


def _dispatch_command(argv: Sequence[str]) -> None:
    if not argv or argv[0] == "help":
        argv = [*argv[1:], "--help"]
    name = argv[0]
    if name == "--version":
        print(f"schuss {schuss.__version__}")
    elif name in ("--help", "-h"):
        print(_format_overview())
    elif name in COMMANDS:
        _run_subcommand(name, COMMANDS[name], argv[1:])
    else:
        raise OptionError(f"Unknown command {name!r}. {format_suggestion(name, COMMANDS)}")


def _run_subcommand(name: str, module: ModuleType, argv: Sequence[str]) -> None:
    parser = CommandParser(
        f"schuss {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.add_arguments(parser)
    try:
        arguments, unparsed = parser.parse_known_intermixed_args(list(attach_values(argv)))
    except SystemExit:  # the help has been printed
        return
    parser.check_unparsed_arguments(unparsed)
    module.run_command(arguments)


def _format_overview() -> str:
    """Return the output of ``schuss --help``."""
    lines = ["usage: schuss COMMAND ...", "", "Train linear, additive and neural models on tables, with no tuning.", ""]
    lines += [f"  {name:16}{(module.__doc__ or ' ').splitlines()[0]}" for name, module in COMMANDS.items()]
    lines += ["", "'schuss COMMAND --help' lists a command's options; 'schuss --version' gives the version."]
    return "\n".join(lines)
