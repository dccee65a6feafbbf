"""End-to-end commands, from a file to a model and from a file to predictions, timed as subprocesses."""

import argparse
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas
from scipy.special import expit
from sklearn.metrics import log_loss

from benchmarks.harness.commands import SCHUSS_COMMAND, run_command
from benchmarks.harness.datasets import find_source_file
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import time_interleaved

PIPELINE_COMMAND = (sys.executable, Path(__file__).parent / "peers" / "pipeline.py")
VW_COMMAND = (sys.executable, "-m", "vowpalwabbit", "--quiet", "--loss_function", "logistic")
VW_PASS_COUNTS = (1, 2, 3, 5, 10, 20)
VW_LEARNING_RATES = (0.5, 2, 8)
NUMERIC_COLUMNS = ["dep_delay", "distance", "sched_dep_time"]
CATEGORICAL_COLUMNS = ["carrier", "origin", "dest", "tailnum"]
Row = dict[str, Any]


def _write_flights(options: argparse.Namespace, directory: Path, copy_count: int = 1) -> tuple[Path, Path]:
    """Shuffle the flights, and write ``copy_count`` copies of 90% as the training file and 10% as the test file."""
    table = pandas.read_csv(find_source_file("flights", options.data)).dropna(subset="arr_delay")
    table = table.sample(frac=1, random_state=0)
    table = table.assign(late=(table.arr_delay > 15) * 1)
    table = table[["late", *NUMERIC_COLUMNS, *CATEGORICAL_COLUMNS]].convert_dtypes()
    test_row_count = len(table) // 10
    train_path = directory / "train.csv"
    test_path = directory / "test.csv"
    header, body = table[test_row_count:].to_csv(index=False).split("\n", 1)
    train_path.write_text(f"{header}\n{body * copy_count}")
    table[:test_row_count].to_csv(test_path, index=False)
    return train_path, test_path


def _convert_to_vw(csv_path: Path) -> Path:
    """Write a flights file in Vowpal Wabbit's text format, and return the new path."""
    table = pandas.read_csv(csv_path)
    labels = (2 * table.late - 1).astype(str) + " |"
    fields = [f"{name}:" + table[name].astype(str) for name in NUMERIC_COLUMNS]
    fields += [f"{name}=" + table[name].astype(str) for name in CATEGORICAL_COLUMNS]
    vw_path = csv_path.with_suffix(".vw")
    vw_path.write_text("\n".join(labels.str.cat(fields, " ")) + "\n")
    return vw_path


def _build_training_calls(path: Path, target: str, directory: Path) -> tuple[Callable[..., str], Callable[[], str]]:
    """Return the calls that train schuss and the pipeline on ``path``, and save their models in ``directory``."""
    schuss_call = partial(
        run_command, *SCHUSS_COMMAND, "train", path, "--target", target, "-o", directory / "model.schuss"
    )
    peer_call = partial(run_command, *PIPELINE_COMMAND, "train", path, target, directory / "model.joblib")
    return schuss_call, peer_call


def _compare_times(
    options: argparse.Namespace, peer_name: str, schuss_call: Callable[[], Any], peer_call: Callable[[], Any]
) -> Row:
    """Time both calls, and return their table row."""
    timings = time_interleaved({"schuss": schuss_call, "peer": peer_call}, options.runs)
    return {
        "peer": peer_name,
        "peer, s": timings["peer"].seconds,
        "schuss, s": timings["schuss"].seconds,
        "ratio": timings["peer"].seconds / timings["schuss"].seconds,
        "held-out log loss": None,
    }


def _compare_test_losses(directory: Path, test_path: Path, peer_loss: float) -> Row:
    """Evaluate the schuss model saved in ``directory``, and return the table cell with both losses."""
    metrics = json.loads(run_command(*SCHUSS_COMMAND, "evaluate", directory / "model.schuss", test_path, "--json"))
    return {"held-out log loss": f"{metrics['log_loss']:.4f} against {peer_loss:.4f}"}


def measure_training(options: argparse.Namespace, directory: Path, copy_count: int = 1) -> Row:
    """Compare ``schuss train`` with the pipeline on ``copy_count`` copies of the flights."""
    train_path, test_path = _write_flights(options, directory, copy_count)
    row = _compare_times(options, "pipeline", *_build_training_calls(train_path, "late", directory))
    test_table = pandas.read_csv(test_path)
    pipeline = joblib.load(directory / "model.joblib")
    peer_loss = log_loss(test_table.late, pipeline.predict_proba(test_table))
    return row | _compare_test_losses(directory, test_path, peer_loss)


def measure_prediction(options: argparse.Namespace, directory: Path) -> Row:
    """Compare ``schuss predict`` with the pipeline on the flights."""
    path, _ = _write_flights(options, directory)
    for train in _build_training_calls(path, "late", directory):
        train()
    schuss_call = partial(
        run_command, *SCHUSS_COMMAND, "predict", directory / "model.schuss", path, "-o", directory / "schuss.csv"
    )
    peer_call = partial(
        run_command, *PIPELINE_COMMAND, "predict", directory / "model.joblib", path, directory / "peer.csv"
    )
    return _compare_times(options, "pipeline", schuss_call, peer_call)


def measure_vowpal_wabbit(options: argparse.Namespace, directory: Path) -> Row:
    """Compare ``schuss train`` with the fastest setting that is within 0.1% of Vowpal Wabbit's best test loss."""
    train_path, test_path = _write_flights(options, directory)
    vw_train_path = _convert_to_vw(train_path)
    vw_test_path = _convert_to_vw(test_path)
    model_path = directory / "model.vw"
    scores_path = directory / "scores"
    y_test = pandas.read_csv(test_path).late

    def train_vw(pass_count: int, learning_rate: float) -> None:
        flags = ["--passes", pass_count, "-l", learning_rate]
        if pass_count > 1:
            flags += ["--kill_cache", "--cache_file", directory / "cache", "--holdout_off"]
        run_command(*VW_COMMAND, "-d", vw_train_path, *flags, "-f", model_path)

    def compute_test_loss(pass_count: int, learning_rate: float) -> float:
        train_vw(pass_count, learning_rate)
        run_command(*VW_COMMAND, "-t", "-i", model_path, "-d", vw_test_path, "-p", scores_path)
        return log_loss(y_test, expit(np.loadtxt(scores_path)))

    losses = {setting: compute_test_loss(*setting) for setting in itertools.product(VW_PASS_COUNTS, VW_LEARNING_RATES)}
    max_loss = 1.001 * min(losses.values())
    pass_count, learning_rate = next(setting for setting, loss in losses.items() if loss <= max_loss)
    peer_name = f"Vowpal Wabbit, {pass_count} passes at learning rate {learning_rate}"
    schuss_call, _ = _build_training_calls(train_path, "late", directory)
    row = _compare_times(options, peer_name, schuss_call, partial(train_vw, pass_count, learning_rate))
    return row | _compare_test_losses(directory, test_path, losses[pass_count, learning_rate])


def measure_houses(options: argparse.Namespace, directory: Path, *, cold_cache: bool = False) -> Row:
    """Compare ``schuss train`` with the pipeline on House Prices. With ``cold_cache``, each run compiles kernels."""
    path = find_source_file("house_prices", options.data)
    schuss_call, peer_call = _build_training_calls(path, "SalePrice", directory)

    def train_with_cold_cache() -> str:
        return schuss_call(NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=directory))

    return _compare_times(options, "pipeline", train_with_cold_cache if cold_cache else schuss_call, peer_call)


def measure_help(options: argparse.Namespace, directory: Path) -> Row:
    """Compare ``schuss --help`` with the interpreter's startup time."""
    schuss_call = partial(run_command, *SCHUSS_COMMAND, "--help")
    peer_call = partial(run_command, sys.executable, "-c", "")
    return _compare_times(options, "empty Python", schuss_call, peer_call)


CASES: dict[str, Callable[[argparse.Namespace, Path], Row]] = {
    "train": measure_training,
    "train-x10": partial(measure_training, copy_count=10),
    "wabbit": measure_vowpal_wabbit,
    "predict": measure_prediction,
    "houses": measure_houses,
    "houses-first-run": partial(measure_houses, cold_cache=True),
    "help": measure_help,
}


def run_benchmark(options: argparse.Namespace) -> None:
    """Print seconds per command. Each case runs in a new temporary directory."""

    def measure_cases() -> Iterator[Row]:
        for name in select_cases(CASES, options.only):
            with tempfile.TemporaryDirectory() as directory:
                yield {"case": name} | CASES[name](options, Path(directory))

    print_table(measure_cases())
