"""Write a saved model's predictions as CSV or Parquet, one row for each row read.

schuss predict houses.schuss new.csv --keep id -o predictions.csv
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import schuss
from schuss.cli.options import add_options, add_threshold_argument, parse_options, split_names
from schuss.cli.output import check_output_path, print_notice
from schuss.errors import OptionError
from schuss.options import get_option_names

if TYPE_CHECKING:
    from schuss.io.table_writer import NamedColumns


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL DATA... [-o FILE] [options]"
    parser.add_argument("model_path", metavar="MODEL", help="A saved model.")
    parser.add_argument("data", nargs="+", metavar="DATA", help="Files, directories or patterns; - is stdin.")
    output_help = "Write here, not to standard output: .csv, .csv.gz, .csv.zst, .csv.bz2, .csv.xz or .parquet."
    parser.add_argument("-o", "--output", default="-", metavar="FILE", help=output_help)
    parser.add_argument("--keep", type=split_names, action="extend", default=[], metavar="A,B", help="Columns to copy.")
    parser.add_argument("--proba", action="store_true", help="Add each class's probability.")
    details = parser.add_mutually_exclusive_group()
    details.add_argument("--explain", action="store_true", help="Add each column's contribution to the score.")
    details.add_argument("--interval", action="store_true", help="Add confidence limits for the mean or probability.")
    parser.add_argument("--confidence", type=float, metavar="X", help="The level of --interval. [0.95]")
    add_threshold_argument(parser)
    add_options(parser, ["offset", "exposure", "cluster", *get_option_names("file")])


def run_command(arguments: argparse.Namespace) -> None:
    from schuss.archive import write_atomically
    from schuss.io.table_writer import check_table_path, is_parquet_path, write_table

    if arguments.confidence is not None and not arguments.interval:
        raise OptionError("--confidence sets the level of the intervals, so it needs --interval.")
    path = arguments.output
    if path != "-":
        check_output_path(path, [arguments.model_path, *arguments.data])
        check_table_path(path)
    batches = _generate_batches(schuss.load(arguments.model_path), arguments, keep_types=is_parquet_path(path))
    if path == "-":
        write_table(sys.stdout.buffer, path, batches)
        return
    with write_atomically(path) as file:
        row_count = write_table(file, path, batches)
    print_notice(f"Saved {row_count:,} predictions to {path}.")


def _generate_batches(
    model: "schuss.Model", arguments: argparse.Namespace, keep_types: bool
) -> Iterator["NamedColumns"]:
    """Yield the output's columns, each after its name, a batch of rows at a time."""
    from schuss.io.csv_writer import CodedColumn
    from schuss.model import outputs

    outputs.check_threshold(model.fit, arguments.threshold)
    if arguments.proba:
        outputs.check_has_probabilities(model.fit)
    target_name = model.encoder.target_name
    labels = [] if model.classes is None else list(model.classes)
    options = parse_options(arguments)
    options |= {"keep": arguments.keep, "keep_types": keep_types}
    if arguments.confidence is not None:
        options["confidence"] = arguments.confidence
    iterate_chunks: Callable[..., Iterator[Any]] = model.explain_chunks if arguments.explain else model.score_chunks
    if arguments.interval:
        iterate_chunks = model.interval_chunks
    for batch, scores, *details in iterate_chunks(arguments.data, **options):
        contributions = details[0] if arguments.explain else {}
        columns: list[tuple[str, Any]] = [
            (f"actual({name})" if name == target_name or name in contributions else name, column)
            for name, column in batch.passthrough_columns.items()
        ]
        if labels:
            class_indices = outputs.apply_threshold(scores, model.fit, arguments.threshold)
            columns.append((target_name, CodedColumn(class_indices, labels)))
        else:
            columns.append((target_name, outputs.predict_values(scores, model.fit.link)))
        if arguments.proba:
            probabilities = outputs.compute_probabilities(scores, model.fit.link)
            columns += [(f"p({label!s})", column) for label, column in zip(labels, probabilities.T, strict=True)]
        for name, values in contributions.items():
            names = [name] if values.shape[1] == 1 else [f"{name}({label!s})" for label in labels]
            columns += zip(names, values.T, strict=True)
        if arguments.interval:
            columns += _name_interval_columns(details[0], labels, has_probabilities=arguments.proba)
        yield columns


def _name_interval_columns(interval: dict[str, Any], labels: list[Any], has_probabilities: bool) -> "NamedColumns":
    """Return the limits of the mean; for a classifier, those of each probability that ``interval`` has, after it."""
    if not labels:
        return [(name, interval[name][:, 0]) for name in ("lower", "upper")]
    prefixes = {} if has_probabilities else {"prediction": "p"}
    prefixes |= {"lower": "lower", "upper": "upper"}
    return [
        (f"{prefix}({label!s})", interval[name][:, index])
        for index, label in enumerate(labels[-interval["lower"].shape[1] :])
        for name, prefix in prefixes.items()
    ]
