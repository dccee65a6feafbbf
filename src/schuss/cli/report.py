"""Write a saved model's report: one HTML file with its metrics, terms and calibration.

schuss report houses.schuss sold.csv -o report.html
"""

import argparse

import schuss
from schuss.cli.options import add_options, parse_options
from schuss.cli.output import check_output_path, print_notice
from schuss.experiments.options import infer_output_format
from schuss.options import get_option_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [DATA...] -o HTML [options]"
    parser.add_argument("model_path", metavar="MODEL", help="A saved model.")
    parser.add_argument("data", nargs="*", metavar="DATA", help="Labeled rows, ideally held out; - is stdin.")
    parser.add_argument("-o", "--output", metavar="HTML", required=True, help="Write the report here.")
    parser.add_argument("-t", "--target", metavar="COL", help="The target column, if not named as in training.")
    parser.add_argument("--label", default="given", metavar="TEXT", help="What the rows are, such as test. [given]")
    add_options(parser, ["weight", "offset", "exposure", "cluster", *get_option_names("file")])


def run_command(arguments: argparse.Namespace) -> None:
    check_output_path(arguments.output, [arguments.model_path, *arguments.data])
    infer_output_format(arguments.output, ["html"])
    model = schuss.load(arguments.model_path)
    data = arguments.data or None
    model.save_report(arguments.output, data, arguments.target, label=arguments.label, **parse_options(arguments))
    print_notice(f"Saved the report to {arguments.output}.")
