"""Compute a saved model's metrics on labeled rows.

schuss evaluate houses.schuss sold.csv
"""

import argparse

import schuss
from schuss.cli.options import add_options, add_threshold_argument, parse_options
from schuss.cli.output import print_json
from schuss.options import get_option_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL DATA... [options]"
    parser.add_argument("model_path", metavar="MODEL", help="A saved model.")
    parser.add_argument("data", nargs="+", metavar="DATA", help="Files, directories or patterns; - is stdin.")
    parser.add_argument("-t", "--target", metavar="COL", help="The target column, if not named as in training.")
    add_threshold_argument(parser)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    add_options(parser, ["weight", "offset", "exposure", "cluster", *get_option_names("file")])


def run_command(arguments: argparse.Namespace) -> None:
    model = schuss.load(arguments.model_path)
    metrics = model.evaluate(
        arguments.data, arguments.target, threshold=arguments.threshold, **parse_options(arguments)
    )
    if arguments.json:
        print_json(metrics)
        return
    width = max(map(len, metrics)) + 2
    for name, value in metrics.items():
        print(f"{name:{width}}{value:,}" if isinstance(value, int) else f"{name:{width}}{value:.6g}")
