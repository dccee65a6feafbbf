"""Training on local single-threaded Dask workers, on generated rows: scaling, dask-ml, and the cost of a round."""

import contextlib
import os
import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet
from distributed import Client, wait
from scipy import sparse

import schuss
from benchmarks.harness.memory import measure_peak_megabytes
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import time_call, time_interleaved
from benchmarks.reference.distributed_objective import DistributedObjective
from schuss.cluster import connect_cluster, open_distributed_training_data
from schuss.cluster.connection import start_local_cluster
from schuss.options import Settings
from schuss.problem.construction import build_problem
from schuss.solvers.newton.local_objective import HessianSampling, LocalObjective, ProblemScaling

FEATURE_COUNT = 10
PARTITION_COUNT = 20
TARGET_GAP = 1e-4
MAX_PEER_ITERATIONS = 30
LARGE_INPUT_FACTOR = 4  # scaling is also timed on this multiple of --rows
TIMED_ROUND_COUNT = 15


def add_arguments(parser):
    """Add the ``--rows`` flag."""
    parser.add_argument("--rows", type=int, default=20_000_000, help="number of rows to generate")


def generate_dense(seed, row_count, class_count=2):
    """Return correlated features and noisy labels. Every ``seed`` samples the same distribution."""
    model_rng = np.random.default_rng(0)
    row_rng = np.random.default_rng([1, seed])
    mixing = np.eye(FEATURE_COUNT) + model_rng.normal(0, 0.3, (FEATURE_COUNT, FEATURE_COUNT))
    X = row_rng.standard_normal((row_count, FEATURE_COUNT)) @ (mixing / np.linalg.norm(mixing, axis=0))
    scores = X @ model_rng.normal(0, 0.4, (FEATURE_COUNT, class_count)) + np.linspace(1, 0, class_count)
    return X, (scores + row_rng.gumbel(size=scores.shape)).argmax(axis=1)


def generate_sparse(seed, row_count, feature_count=100_000, tokens_per_row=30):
    """Return token counts whose frequencies follow Zipf's law, and noisy labels."""
    rng = np.random.default_rng([2, seed])
    indices = (feature_count ** rng.random(row_count * tokens_per_row)).astype(np.int32) - 1
    indptr = np.arange(row_count + 1) * tokens_per_row
    X = sparse.csr_matrix((np.ones(len(indices)), indices, indptr), (row_count, feature_count))
    X.sum_duplicates()
    true_coef = np.random.default_rng(0).normal(0, 0.4, feature_count)
    return X, (X @ true_coef + rng.logistic(size=row_count) > 0) * 1


@contextlib.contextmanager
def start_workers(worker_count):
    """Yield a client of a local cluster with ``worker_count`` single-threaded workers."""
    with start_local_cluster(worker_count, threads=worker_count) as cluster, Client(cluster) as client:
        yield client


def persist_data(client, generate, row_count, partition_count=PARTITION_COUNT):
    """Return ``X`` and ``y`` from ``generate`` as Dask arrays that are persisted on the workers."""
    partition_size = row_count // partition_count
    X_sample, _ = generate(0, 1)
    shape = (partition_size, X_sample.shape[1])
    partitions = [dask.delayed(generate)(seed, partition_size) for seed in range(partition_count)]
    X = da.concatenate([da.from_delayed(partition[0], shape, meta=X_sample[:0]) for partition in partitions])
    y = da.concatenate([da.from_delayed(partition[1], (partition_size,), int) for partition in partitions])
    arrays = client.persist([X, y])
    wait(arrays)
    return arrays


def write_partition(path, seed, row_count):
    """Write ``row_count`` dense float32 rows as a Parquet file."""
    X, y = generate_dense(seed, row_count)
    columns = {f"x{index}": column for index, column in enumerate(X.T.astype(np.float32))}
    pyarrow.parquet.write_table(pa.table(columns | {"y": y}), path, use_dictionary=False)


def measure_scaling(options):
    """Time training from Parquet files on one worker and on two, excluding cluster startup."""
    with tempfile.TemporaryDirectory() as directory, start_workers(1) as one_worker, start_workers(2) as two_workers:
        all_paths = [Path(directory, f"{seed:03}.parquet") for seed in range(LARGE_INPUT_FACTOR * PARTITION_COUNT)]
        partition_size = options.rows // PARTITION_COUNT
        futures = two_workers.map(write_partition, all_paths, range(len(all_paths)), row_count=partition_size)
        two_workers.gather(futures)
        os.sync()
        # The default memory budget is per worker, so with it only the single worker would spill to disk.
        train = partial(schuss.train, target="y", memory="100GB")
        for paths in (all_paths[:PARTITION_COUNT], all_paths):
            calls = {1: partial(train, paths, cluster=one_worker), 2: partial(train, paths, cluster=two_workers)}
            timings = time_interleaved(calls, options.runs)
            model = timings[2].result
            yield {
                "Rows": f"{model.to_dict()['rows']:,}",
                "One worker, s": timings[1].seconds,
                "Two workers, s": timings[2].seconds,
                "Speedup": timings[1].seconds / timings[2].seconds,
                "Rounds": model.rounds,
                "Gap": model.gap,
                "Client and scheduler, MB": measure_peak_megabytes(calls[2]),
            }


def fit_dask_ml_logistic(solver, X, y, iteration_count):
    """Return the coefficients and intercept of dask-ml's ``solver``."""
    from dask_ml.linear_model import LogisticRegression

    model = LogisticRegression(solver=solver, max_iter=iteration_count, tol=1e-12).fit(X, y)
    return np.append(model.coef_, model.intercept_)


def fit_dask_ml_incremental(X, y, iteration_count):
    """Return the coefficients and intercept after ``iteration_count`` epochs of scikit-learn's SGD."""
    from dask_ml.wrappers import Incremental
    from sklearn.linear_model import SGDClassifier

    # Averaging at a constant learning rate is SGD's best setting here. The rows are already in random order.
    sgd = SGDClassifier("log_loss", alpha=1 / len(y), learning_rate="constant", eta0=0.001, average=True, shuffle=False)
    model = Incremental(sgd, shuffle_blocks=False)
    for _ in range(iteration_count):
        model.partial_fit(X, y, classes=[0, 1])
    return np.append(model.coef_, model.intercept_)


def fit_schuss(client, X, y):
    """Return the coefficients and intercept of schuss's default solver."""
    model = schuss.train(X, y, standardize=False, cluster=client)
    return np.append(model.coef, model.intercept)


PEERS = {
    "Incremental": fit_dask_ml_incremental,
    **{solver: partial(fit_dask_ml_logistic, solver) for solver in ("newton", "lbfgs", "admm")},
}


def find_min_iterations(fit_peer, objective):
    """Return the smallest iteration count at which ``fit_peer`` reaches `TARGET_GAP` on the data of ``objective``."""
    for iteration_count in range(1, MAX_PEER_ITERATIONS):
        if objective.compute_gap(fit_peer(objective.X, objective.y, iteration_count)) <= TARGET_GAP:
            return iteration_count
    return MAX_PEER_ITERATIONS


def measure_peers(options):
    """Time each peer at the smallest iteration count that reaches the target on 5% of the rows, or at one more."""
    with start_workers(2) as client:
        X_sample, y_sample = persist_data(client, generate_dense, options.rows // 20, 2)
        X, y = persist_data(client, generate_dense, options.rows)
        sample_objective = DistributedObjective(client, X_sample, y_sample)
        objective = DistributedObjective(client, X, y)
        schuss_seconds, params = time_interleaved({"schuss": partial(fit_schuss, client, X, y)}, options.runs)["schuss"]
        yield {
            "Solver": "schuss",
            "Iterations": "",
            "Seconds": schuss_seconds,
            "Gap": objective.compute_gap(params),
            "Ratio": "",
        }
        for name, fit_peer in PEERS.items():
            if f"race/{name}" not in list_selected_cases(options):
                continue
            # An SGD epoch makes more progress on more rows, so the sample would overestimate its iteration count.
            min_iterations = 1 if name == "Incremental" else find_min_iterations(fit_peer, sample_objective)
            for iteration_count in (min_iterations, min_iterations + 1):
                seconds, params = time_call(partial(fit_peer, X, y, iteration_count))
                gap = objective.compute_gap(params)
                if gap <= TARGET_GAP:
                    break
            yield {
                "Solver": f"dask-ml {name}",
                "Iterations": iteration_count,
                "Seconds": seconds,
                "Gap": gap,
                "Ratio": seconds / schuss_seconds,
            }


def measure_round_counts(options):
    """Count the communication rounds to convergence on four problems."""
    with start_workers(2) as client:
        for name, generate, row_count, train_options in [
            ("Logistic", generate_dense, 2_000_000, {}),
            ("Softmax, 5 classes", partial(generate_dense, class_count=5), 2_000_000, {"loss": "log_loss"}),
            ("Logistic, L1", generate_dense, 2_000_000, {"l1_ratio": 1, "alpha": 0.01}),
            ("Logistic, sparse", generate_sparse, 400_000, {}),
        ]:
            X, y = persist_data(client, generate, row_count, 4)
            model = schuss.train(X, y, cluster=client, **train_options)
            shape = f"{row_count:,} x {X.shape[1]:,}"
            yield {"Problem": name, "Shape": shape, "Rounds": model.rounds, "Gap": model.gap}


def measure_round_overhead(options):
    """Time a typical Newton round on shards with negligible compute, and count all bytes sent over sockets."""
    cases = [(generate_dense, 2), (generate_dense, 20), (generate_dense, 200), (generate_sparse, 20)]
    with start_workers(2) as client, connect_cluster(Settings.parse({"cluster": client})) as settings:
        for generate, shard_count in cases:
            X, y = persist_data(client, generate, 50 * shard_count, shard_count)
            with open_distributed_training_data(X, y, settings, "auto") as (encoder, executor):
                problem = build_problem(executor, settings, encoder.classes, ())
                objective = LocalObjective(ProblemScaling(problem))
                sampling = HessianSampling(0, None) if generate is generate_dense else None  # too wide for a Hessian
                run_round = partial(objective.evaluate_at, np.zeros(problem.shape), sampling)
                run_round()
                initial_bytes_sent = psutil.net_io_counters().bytes_sent
                seconds = statistics.median(time_call(run_round).seconds for _ in range(TIMED_ROUND_COUNT))
                bytes_sent = psutil.net_io_counters().bytes_sent - initial_bytes_sent
            yield {
                "Columns": X.shape[1],
                "Shards": shard_count,
                "ms per round": seconds * 1e3,
                "kB per round": bytes_sent / TIMED_ROUND_COUNT / 1e3,
            }


def list_selected_cases(options):
    """Return the cases that ``--only`` selects."""
    return select_cases(["scaling", *(f"race/{name}" for name in PEERS), "rounds", "overhead"], options.only)


def run_benchmark(options):
    """Print a table for each selected group of cases."""
    warnings.simplefilter("ignore", FutureWarning)
    groups = {
        "scaling": measure_scaling,
        "race": measure_peers,
        "rounds": measure_round_counts,
        "overhead": measure_round_overhead,
    }
    for group, measure in groups.items():
        if any(case.startswith(group) for case in list_selected_cases(options)):
            print_table(measure(options))
