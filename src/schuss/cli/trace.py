"""Print each update of a run, to check against a calculation by hand.

  schuss trace points.csv --target y --learning-rate 0.1 --epochs 2

Unlike train, it defaults to one epoch of SGD, a row at a time, in order, unstandardized and unpenalized.
"""

import argparse

import schuss
from schuss.cli.experiment import add_experiment_arguments, run_experiment
from schuss.cli.options import add_options, parse_options
from schuss.experiments.options import TRACE_DEFAULTS, TRACE_OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)
    parser.add_argument("--limit", type=int, default=1000, metavar="N", help="Stop after this many updates. [1000]")
    add_options(parser, TRACE_OPTIONS, **TRACE_DEFAULTS)


def run_command(arguments: argparse.Namespace) -> None:
    run_experiment(schuss.trace, arguments, parse_options(arguments) | {"limit": arguments.limit})
