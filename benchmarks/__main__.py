"""Run one benchmark, or all of them: ``python -m benchmarks [NAME] --data DIR``.

A benchmark is a module of this package with a function ``run_benchmark(options)``. It declares any additional flags
in ``add_arguments(parser)``.
"""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

BENCHMARKS = {
    "features": "every feature through every interface, on small and large inputs, against its closest peer",
    "epoch": "an epoch of plain SGD, against scikit-learn",
    "minibatch": "the first-order optimizers at batch size 64, against JAX and NumPy",
    "race": "seconds to a relative gap of 1e-4, against the fastest exact solver",
    "shapes": "the same on 200 generated problems of many shapes, losses and penalties",
    "files": "end-to-end commands from file to model, against pandas with scikit-learn and Vowpal Wabbit",
    "held_out": "held-out loss on real tables, against a pipeline written for each",
    "cross_validation": "five folds from a file, against one fit and against scikit-learn on the same folds",
    "additive": "the additive model against LightGBM, EBM and mgcv; streamed, on two workers, and on ten million rows",
    "networks": "the MLP: an epoch against JAX and scikit-learn, untuned accuracy on images, and loss against LightGBM",
    "drift": "next-day loss on a year of flights, for each method of updating the model",
    "large": "a generated file far larger than the memory budget",
    "memory_budget": "peak resident memory on files of ids and of text, against the budget",
    "small_files": "2,000 small files, against one file of the same rows",
    "cluster": "Dask workers: two against one, against dask-ml, and the cost of a round",
    "experiments": "the grid of learning rates and batch sizes against NumPy loops, and the tutorial's commands",
    "estimators": "the estimators against scikit-learn's SGD: fit, and single-row calls",
    "latency": "one row predicted from a dict, against a scikit-learn pipeline",
    "gpu": "Adam steps, a full pass and the automatic solver on an NVIDIA GPU, against JAX and PyTorch",
    "standard_errors": "robust standard errors on freMTPL2, against glum and statsmodels",
    "coverage": "how often confidence intervals contain the truth, in simulations",
    "sweep": "whether model.converged is correct, on 2,000 generated problems",
}


def build_parser() -> argparse.ArgumentParser:
    """Return a parser for the flags that every benchmark accepts."""
    listing = "\n".join(f"  {name:18}{description}" for name, description in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks [NAME]",
        description=f"Without NAME, run all benchmarks:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--data", type=Path, default="data", help="directory of the public data sets")
    parser.add_argument("--cache", type=Path, default=".cache/benchmarks", help="directory for matrices and results")
    parser.add_argument("--only", type=lambda names: names.split(","), help="cases to run, such as a9a,hinge*")
    parser.add_argument("--quick", action="store_true", help="time only schuss, and use the peers' cached times")
    parser.add_argument("--runs", type=int, default=5, help="number of timed runs of each implementation")
    parser.add_argument("--peer-python", type=Path, help="a Python 3.12 interpreter with Snap ML and Cyanure, for race")
    return parser


def run_all_benchmarks(arguments: list[str]) -> None:
    """Run each benchmark in a separate process, which isolates its threads, settings and memory."""
    build_parser().parse_args(arguments)
    failed = [name for name in BENCHMARKS if subprocess.call([sys.executable, "-m", "benchmarks", name, *arguments])]
    if failed:
        sys.exit(f"Failed benchmarks: {', '.join(failed)}")


def main(arguments: list[str]) -> None:
    """Run the benchmark named by ``arguments[0]``, or all benchmarks if it names none."""
    # These variables slow the peers. OpenBLAS reads them when NumPy is imported.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    if not (arguments and arguments[0] in BENCHMARKS):
        run_all_benchmarks(arguments)
        return
    name, *flags = arguments
    module = importlib.import_module(f"benchmarks.{name}")
    parser = build_parser()
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    print(f"\n## {name}: {BENCHMARKS[name]}\n", flush=True)
    module.run_benchmark(parser.parse_args(flags))


if __name__ == "__main__":
    main(sys.argv[1:])
