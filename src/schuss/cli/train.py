"""Train a model on a table.

  schuss train houses.csv --target price -o houses.schuss

A Boolean flag such as --shuffle is turned off by --no-shuffle. The word 'none' unsets an option.
"""

import argparse
import os
import warnings
from contextlib import nullcontext
from typing import Any

import schuss
from schuss.cli.options import add_options, add_training_data_arguments, get_training_data, parse_options
from schuss.cli.output import check_output_path, print_json, print_notice, print_summary
from schuss.experiments.options import IMAGE_FORMATS, infer_output_format
from schuss.options import get_option_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DATA... --target COL [-o MODEL] [options]"
    add_training_data_arguments(parser)
    parser.add_argument("-o", "--output", metavar="MODEL", help="Save the model here.")
    parser.add_argument("--update", metavar="MODEL", help="Update this model with the rows; in place, without -o.")
    parser.add_argument("--plot", metavar="PNG", help="Draw the learning curve, effects and predictions; or as SVG.")
    parser.add_argument("--report", metavar="HTML", help="Write a report: metrics, terms, calibration and more.")
    parser.add_argument("--json", action="store_true", help="Print the summary as JSON.")
    add_options(parser)


def run_command(arguments: argparse.Namespace) -> None:
    options = parse_options(arguments)
    output_path = arguments.update if arguments.output is None else arguments.output
    inputs = [*arguments.data, options.get("validation"), options.get("checkpoint")]
    if output_path is not None:
        check_output_path(output_path, inputs)
    if arguments.plot is not None:
        check_output_path(arguments.plot, [*inputs, output_path, arguments.update])
        infer_output_format(arguments.plot, IMAGE_FORMATS)
    if arguments.report is not None:
        check_output_path(arguments.report, [*inputs, output_path, arguments.update])
        infer_output_format(arguments.report, ["html"])
    if arguments.update is not None:
        model = _update_model(arguments, options, output_path)
    else:
        model = schuss.train(get_training_data(arguments), arguments.target, **options)
        if output_path is not None:
            model.save(output_path)
    # The summary already reports the missing values.
    with warnings.catch_warnings(action="ignore", category=schuss.DataWarning):
        if arguments.plot is not None:
            _save_plot(model, arguments.plot, _select_shown_rows(arguments, options))
        if arguments.report is not None:
            model.save_report(arguments.report, **_select_shown_rows(arguments, options))
            print_notice(f"Saved the report to {arguments.report}.")
    if arguments.json:
        print_json(model.to_dict())
        return
    print_summary(model)
    if output_path is None:
        print_notice("The model was not saved; -o MODEL saves it.")
    else:
        print_notice(f"Saved the model to {output_path}.")


def _update_model(arguments: argparse.Namespace, options: dict[str, Any], output_path: str) -> "schuss.Model":
    """Load, update and save the model of ``--update``."""
    from schuss.model.versions import lock_model_file

    # The lock serializes concurrent commands, so that each loads the result of the previous one.
    with lock_model_file(output_path) if os.path.isfile(output_path) else nullcontext():
        model = schuss.load(arguments.update)
        model.update(get_training_data(arguments), arguments.target, **options)
        model.save(output_path)
    return model


def _select_shown_rows(arguments: argparse.Namespace, options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that give a plot or a report a separate validation set, or else the training files.

    A pipe cannot be read again, so there are then none, and the model shows its sample of training rows.
    """
    validation = options.get("validation")
    if isinstance(validation, str) and _can_read_again(validation):
        rows = {"data": validation, "label": "validation"}
    elif all(map(_can_read_again, arguments.data)):
        label = "training and validation" if isinstance(validation, float) else "training"
        rows = {"data": arguments.data, "target": arguments.target, "label": label}
    else:
        return {}
    names = ("offset", "exposure", "cluster", *get_option_names("file"))
    return rows | {name: options[name] for name in names if name in options}


def _can_read_again(path: str) -> bool:
    """Return whether ``path`` is a file, a directory or a pattern, and not a pipe or a device."""
    return path != "-" and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path))


def _save_plot(model: "schuss.Model", path: str, rows: dict[str, Any]) -> None:
    from schuss.archive import write_atomically
    from schuss.plots.figures import render_figure

    figure = model.plot(**rows)
    with write_atomically(path) as file:
        file.write(render_figure(figure, infer_output_format(path)))
