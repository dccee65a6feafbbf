"""The additive model: untuned held-out loss and seconds against LightGBM, EBM and mgcv, streamed, and at scale.

Every library has its defaults and all cores. Seconds are those of a fit from a data frame, after a warm-up.
"""

import statistics
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet

import schuss
from benchmarks.cases.further_tables import FURTHER_TABLES, load_further_table
from benchmarks.cases.tables import (
    TABLES,
    Table,
    compute_held_out_loss,
    fit_lightgbm,
    fit_schuss,
    load_table,
    split_table,
)
from benchmarks.harness.commands import measure_training
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import time_call, time_interleaved
from benchmarks.peers.additive import fit_ebm, time_bam
from schuss.parallel import count_cores

EBM_TABLES = ("wine_quality", "california_housing", "adult", "bike_sharing")
"""On the others EBM takes many minutes."""

STREAMED_TABLES = {"california_housing": "2MB", "adult": "4MB", "fremtpl2": "24MB", "flights": "16MB"}
"""A memory budget for each, which its rows exceed."""

SCALE_ROW_COUNTS = {"1M": 1_000_000, "10M": 10_000_000}
SCALE_COLUMN_COUNT = 20
SCALE_BATCH_SIZE = 100_000

type Row = dict[str, Any]
type Predictor = Callable[[pandas.DataFrame], np.ndarray]

fit_additive = partial(fit_schuss, model="additive")


def run_benchmark(options: Namespace) -> None:
    """Print a table for each group. ``--only`` takes cases such as ``tables/adult``, ``further/*`` or ``bam/*``."""
    groups = {
        "tables": (TABLES, _compare_with_lightgbm),
        "further": (FURTHER_TABLES, _compare_with_lightgbm),
        "ebm": (EBM_TABLES, _compare_with_ebm),
        "bam": (["fremtpl2"], _compare_with_bam),
        "streamed": (STREAMED_TABLES, _compare_executors),
        "scale": (SCALE_ROW_COUNTS, _measure_scale),
    }
    warnings.filterwarnings("ignore", category=schuss.DataWarning)
    cases = select_cases((f"{group}/{name}" for group, (names, _) in groups.items() for name in names), options.only)
    for group, (names, measure_cases) in groups.items():
        if selected_names := [name for name in names if f"{group}/{name}" in cases]:
            rows = print_table(measure_cases(selected_names, options))
            for column in (column for column in rows[0] if "ratio" in column):
                print(f"{column}, geometric mean: {statistics.geometric_mean(row[column] for row in rows):.3g}")
            print()


def _load_folds(name: str, options: Namespace) -> list[tuple[Table, Table]]:
    return list(split_table(load_table(name, options.data) if name in TABLES else load_further_table(name)))


def _compute_mean_loss(fit_table: Callable[[Table], Predictor], folds: Sequence[tuple[Table, Table]]) -> float:
    return statistics.mean(compute_held_out_loss(test, fit_table(train)(test.features)) for train, test in folds)


def _compare_with_lightgbm(names: Sequence[str], options: Namespace) -> Iterator[Row]:
    """Yield the held-out losses over LightGBM's, and the seconds on the first fold."""
    for name in names:
        folds = _load_folds(name, options)
        train, _ = folds[0]
        calls = {"LightGBM": partial(fit_lightgbm, train), "schuss": partial(fit_additive, train)}
        timings = time_interleaved(calls, options.runs)
        lightgbm_loss = _compute_mean_loss(fit_lightgbm, folds)
        yield {
            "Table": name,
            "Rows": f"{len(train.target):,}",
            "Linear loss ratio": _compute_mean_loss(partial(fit_schuss, model="linear"), folds) / lightgbm_loss,
            "Additive loss ratio": _compute_mean_loss(fit_additive, folds) / lightgbm_loss,
            **{f"{library} s": timing.seconds for library, timing in timings.items()},
            "Time ratio": timings["schuss"].seconds / timings["LightGBM"].seconds,
        }


def _compare_with_ebm(names: Sequence[str], options: Namespace) -> Iterator[Row]:
    """Yield the loss and the seconds on the first fold, from a single fit of EBM."""
    for name in names:
        train, test = _load_folds(name, options)[0]
        timing = time_interleaved({"schuss": partial(fit_additive, train)}, options.runs)["schuss"]
        ebm_timing = time_call(partial(fit_ebm, train))
        loss, ebm_loss = (compute_held_out_loss(test, each.result(test.features)) for each in (timing, ebm_timing))
        yield {
            "Table": name,
            "Loss ratio to EBM": loss / ebm_loss,
            "EBM s": ebm_timing.seconds,
            "schuss s": timing.seconds,
            "Speed ratio": ebm_timing.seconds / timing.seconds,
        }


def _compare_with_bam(names: Sequence[str], options: Namespace) -> Iterator[Row]:
    """Yield the held-out deviance and the seconds without pairs."""
    for name in names:
        train, test = _load_folds(name, options)[0]
        calls = {
            "bam": partial(time_bam, train, test, count_cores()),
            "schuss": partial(fit_additive, train, interactions=None),
        }
        bam_timing, timing = time_interleaved(calls, options.runs).values()
        yield {
            "Table": name,
            "bam deviance": f"{compute_held_out_loss(test, bam_timing.result):.5f}",
            "schuss deviance": f"{compute_held_out_loss(test, timing.result(test.features)):.5f}",
            "bam s": bam_timing.seconds,
            "schuss s": timing.seconds,
            "Speed-up": bam_timing.seconds / timing.seconds,
        }


def _compare_executors(names: Sequence[str], options: Namespace) -> Iterator[Row]:
    """Yield the relative difference in held-out loss from the fit in memory, and the seconds, all from one file."""
    from distributed import Client

    from schuss.cluster.connection import start_local_cluster

    with (
        start_local_cluster(2, threads=1) as cluster,
        Client(cluster) as client,
        tempfile.TemporaryDirectory() as directory,
    ):
        for name in names:
            train, test = _load_folds(name, options)[0]
            path = Path(directory, f"{name}.csv")
            train.features.assign(target=train.target).to_csv(path, index=False)
            row: Row = {"Table": name}
            losses = []
            variants = {
                "In memory": {},
                "Streamed": {"memory": STREAMED_TABLES[name]},
                "Two workers": {"cluster": client},
            }
            for label, variant in variants.items():
                seconds, predict_means = time_call(partial(fit_additive, Table(path, "target", train.loss), **variant))
                losses.append(compute_held_out_loss(test, predict_means(test.features)))
                row[label] = f"{losses[-1] / losses[0] - 1:+.2%}, {seconds:.1f} s"
            yield row


def _measure_scale(names: Sequence[str], options: Namespace) -> Iterator[Row]:
    """Yield the seconds and the peak memory of the command on generated rows, under a budget of 1 GB."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "generated.parquet")
        flags = "--target", "y", "--model", "additive", "--memory", "1GB"
        _write_generated_rows(path, SCALE_BATCH_SIZE)
        measure_training(path, *flags)
        for name in names:
            _write_generated_rows(path, SCALE_ROW_COUNTS[name])
            seconds, peak_megabytes, summary = measure_training(path, *flags)
            yield {
                "Rows": f"{summary['rows']:,}",
                "Seconds": seconds,
                "Peak resident MB": peak_megabytes,
                "Converged": summary["converged"],
            }


def _write_generated_rows(path: Path, row_count: int) -> None:
    """Write normal columns and a class whose log odds have a curve in each of ten columns, and three pairs."""
    rng = np.random.default_rng(0)
    names = [f"x{index}" for index in range(SCALE_COLUMN_COUNT)]
    schema = pyarrow.schema([*((name, pyarrow.float32()) for name in names), ("y", pyarrow.bool_())])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for _ in range(row_count // SCALE_BATCH_SIZE):
            x = rng.standard_normal((SCALE_COLUMN_COUNT, SCALE_BATCH_SIZE), np.float32)
            scores = np.sin(x[:10] * np.linspace(0.5, 3, 10)[:, None]).sum(axis=0) / 2
            scores += x[0] * x[1] / 2 + np.abs(x[2]) * np.tanh(x[10]) + (x[11] > 0) * x[12] / 2
            writer.write_table(pyarrow.table([*x, scores > rng.logistic(size=SCALE_BATCH_SIZE)], schema=schema))
