"""Estimate how well a model does on new rows.

  schuss cross-validate houses.csv --target price --model linear,additive -o folds.csv

The folds are random and stratified, unless --groups keeps groups together, or --time trains each on the past alone.
"""

import argparse

import schuss
from schuss.cli.experiment import add_experiment_arguments, run_experiment
from schuss.cli.options import add_options, add_threshold_argument, parse_options
from schuss.cli.output import print_json
from schuss.options import OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)
    folds_help = "The number of folds, or a column with each row's fold. [5]"
    parser.add_argument("--folds", type=_parse_folds, default=5, metavar="N", help=folds_help)
    add_threshold_argument(parser)
    parser.add_argument("--json", action="store_true", help="Print the means and each fold's metrics as JSON.")
    add_options(parser, [name for name in OPTIONS if name != "checkpoint"])


def run_command(arguments: argparse.Namespace) -> None:
    options = parse_options(arguments, grid_options=["model"])
    options |= {"folds": arguments.folds, "threshold": arguments.threshold}
    print_result = (lambda result: print_json(result.to_dict())) if arguments.json else None
    run_experiment(schuss.cross_validate, arguments, options, print_result)


def _parse_folds(text: str) -> int | str:
    """Return a count, or else a column's name."""
    try:
        return int(text)
    except ValueError:
        return text
