"""Training on 2,000 small generated files, against one file of the same rows."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas

import schuss
from benchmarks.harness.commands import SCHUSS_COMMAND, run_command
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import time_interleaved

FILE_COUNT = 2000
ROWS_PER_FILE = 50
WRITERS = {"csv": pandas.DataFrame.to_csv, "csv.gz": pandas.DataFrame.to_csv, "parquet": pandas.DataFrame.to_parquet}


def write_files(extension: str, directory: Path) -> tuple[Path, Path]:
    """Write four numbers, a category and a target. Return the single file, and the directory of the small ones."""
    rng = np.random.default_rng(0)
    row_count = FILE_COUNT * ROWS_PER_FILE
    table = pandas.DataFrame(rng.normal(size=(row_count, 4))).add_prefix("x")
    table["kind"] = rng.choice([f"c{index}" for index in range(20)], row_count)
    table = table.assign(y=table.x0 + rng.normal(size=row_count)).round(4)
    write = partial(WRITERS[extension], index=False)
    single_path = directory / f"all.{extension}"
    write(table, single_path)
    (directory / "parts").mkdir()
    for index, rows in table.groupby(table.index // ROWS_PER_FILE):
        write(rows, directory / "parts" / f"{index:04}.{extension}")
    return single_path, directory / "parts"


def measure_cases(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield a row for each format and interface."""
    interfaces = {
        "Python": partial(schuss.train, target="y"),
        "command": partial(run_command, *SCHUSS_COMMAND, "train", "--target", "y"),
    }
    for extension in select_cases(WRITERS, options.only):
        with tempfile.TemporaryDirectory() as directory:
            paths = write_files(extension, Path(directory))
            for interface, train in interfaces.items():
                one, many = time_interleaved({str(path): partial(train, path) for path in paths}, options.runs).values()
                row = {"format": extension, "interface": interface, "one file, s": one.seconds}
                yield row | {f"{FILE_COUNT:,} files, s": many.seconds, "ratio": many.seconds / one.seconds}


def run_benchmark(options: argparse.Namespace) -> None:
    """Print the seconds for one file and for many."""
    print_table(measure_cases(options))
