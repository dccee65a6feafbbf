"""Measure the variance of a batch's gradient against the batch size.

  schuss variance houses.csv --target price --batch-size 1,8,64,all -o variance.png

The gradients are taken at zeros, or at the model that --initial names.
"""

import argparse

import schuss
from schuss.cli.experiment import add_experiment_arguments, run_experiment
from schuss.cli.options import add_options, parse_options
from schuss.experiments.options import VARIANCE_OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)
    batch_size_help = "The sizes to measure; by default from 1 to all."
    parser.add_argument("--batch-size", default=argparse.SUPPRESS, metavar="A,B", help=batch_size_help)
    samples_help = "The number of batches of each size; by default up to 2,000."
    parser.add_argument("--samples", type=int, metavar="N", help=samples_help)
    add_options(parser, VARIANCE_OPTIONS)


def run_command(arguments: argparse.Namespace) -> None:
    options = parse_options(arguments, ["batch_size"])
    options["batch_sizes"] = options.pop("batch_size", None)
    options["samples"] = arguments.samples
    run_experiment(schuss.gradient_variance, arguments, options)
