"""The arguments and the outputs that the commands cross-validate, compare, variance and trace share."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from schuss.cli.messages import rewrite_options
from schuss.cli.options import add_training_data_arguments, get_training_data
from schuss.cli.output import check_output_path, print_notice
from schuss.experiments.options import infer_output_format

if TYPE_CHECKING:
    from schuss.experiments.result import Experiment


def add_experiment_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the data, its target and the outputs."""
    parser.usage = "%(prog)s DATA... --target COL [-o FILE] [options]"
    add_training_data_arguments(parser)
    output_help = "Save a .png or .svg plot, a .csv table or an .html report. May be repeated."
    parser.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=output_help)


def run_experiment(
    function: Callable[..., "Experiment"],
    arguments: argparse.Namespace,
    options: dict[str, Any],
    print_result: Callable[[Any], None] | None = None,
    **plot_options: Any,
) -> None:
    """Check the output paths, call ``function`` with ``options``, print its table and save the outputs."""
    for path in arguments.output:
        check_output_path(path, [*arguments.data, options.get("validation")])
        infer_output_format(path)
    result = function(get_training_data(arguments), arguments.target, **options)
    try:
        (print_result or _print_table)(result)
    finally:  # the files are saved even if standard output is a closed pipe
        for path in arguments.output:
            result.save(path, **plot_options)
            print_notice(f"Saved {path}.")


def _print_table(result: "Experiment") -> None:
    print(rewrite_options(str(result)), flush=True)
