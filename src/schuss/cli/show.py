"""Describe a saved model: how it was trained, and its coefficients.

schuss show houses.schuss --top 5
"""

import argparse

import schuss
from schuss.cli.output import print_json, print_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A saved model.")
    parser.add_argument("--top", type=int, default=100, metavar="N", help="List N terms and features. [100]")
    parser.add_argument("--json", action="store_true", help="Print JSON, with every coefficient.")


def run_command(arguments: argparse.Namespace) -> None:
    model = schuss.load(arguments.model)
    if arguments.json:
        print_json(model.to_dict())
    else:
        print_summary(model, arguments.top)
