"""Run every combination of some options, and compare the runs.

  schuss compare houses.csv --target price --optimizer gd,sgd,adam --batch-size 1,10,all -o report.html

--model and the network, objective, optimizer and stopping options take several comma-separated values. So do
schedules, as in --learning-rate 0.1,inverse:0.1,gamma=0.01,exponential:0.1,gamma=0.001
Slashes separate networks, as in --hidden-sizes 64/64,64
"""

import argparse

import schuss
from schuss.cli.experiment import add_experiment_arguments, run_experiment
from schuss.cli.options import add_options, parse_options, split_names
from schuss.experiments.options import COMPARE_OPTIONS, GRID_OPTIONS, X_COLUMNS, Y_LABELS
from schuss.options import check_value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)
    parser.add_argument("--show", type=split_names, metavar="A,B", help=f"The y-axes: {', '.join(Y_LABELS)}.")
    against_help = f"The x-axes: {', '.join(X_COLUMNS)}; or one option that has several values, such as batch_size."
    parser.add_argument("--against", type=split_names, metavar="A,B", help=against_help)
    tail_help = "The number of final epochs that tail_loss averages; by default a fifth."
    parser.add_argument("--tail-epochs", type=int, metavar="N", help=tail_help)
    add_options(parser, [name for name in COMPARE_OPTIONS if name != "monitor"])


def run_command(arguments: argparse.Namespace) -> None:
    for name in arguments.show or ():
        check_value("--show", name, None, tuple(Y_LABELS))
    options = parse_options(arguments, GRID_OPTIONS) | {"tail_epochs": arguments.tail_epochs}
    varied_options = [name for name in GRID_OPTIONS if isinstance(options.get(name), list)]
    x_names = [name.replace("-", "_") for name in arguments.against or ()]
    for name in x_names:
        check_value("--against", name, None, (*X_COLUMNS, *(varied_options if len(x_names) == 1 else ())))
    run_experiment(schuss.compare, arguments, options, y=arguments.show, x=x_names or None)
