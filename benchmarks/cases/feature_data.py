"""The generated data of the ``features`` benchmark, and its layouts."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas
from scipy import sparse

COLUMN_COUNT = 24
COLUMN_NAMES = [f"x{index}" for index in range(COLUMN_COUNT)]
LAYOUTS: dict[str, Callable[[np.ndarray], Any]] = {
    "C": lambda X: X,
    "fortran": np.asfortranarray,
    "integers": lambda X: X.astype(np.int64),
    "csc": sparse.csc_matrix,
    "frame": functools.partial(pandas.DataFrame, columns=COLUMN_NAMES),
}


@functools.cache
def generate_data(row_count: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return correlated columns of small integers, about half of them 0, with a weight and a target of each type."""
    rng = np.random.default_rng(row_count)
    X = np.rint(1.5 * rng.normal(size=(row_count, COLUMN_COUNT)) + rng.normal(size=(row_count, 1)) + 1)
    X *= rng.random(X.shape) < 0.6
    class_scores = X @ np.random.default_rng(0).normal(size=(COLUMN_COUNT, 5)) / 6
    scores = class_scores[:, 0]
    mean = np.exp(scores / 3)
    return X, {
        "binary": (scores > rng.logistic(size=row_count)) * 1,
        "multiclass": np.argmax(class_scores + rng.gumbel(size=class_scores.shape), axis=1),
        "real": scores + rng.standard_t(5, row_count),
        "count": rng.poisson(mean) * 1.0,
        "positive": rng.gamma(2, mean / 2),
        "weight": rng.uniform(0.2, 1.8, row_count),
    }


def to_text_table(X: np.ndarray) -> pandas.DataFrame:
    """Return one text column, with a token for each value in a row of ``X``."""
    vocabulary = np.array([[f"{name}w{level}" for level in range(40)] for name in COLUMN_NAMES], object)
    tokens = vocabulary[range(COLUMN_COUNT), X.astype(int) + 20]
    return pandas.DataFrame({"note": list(map(" ".join, tokens))})


def to_categorical_table(X: np.ndarray) -> pandas.DataFrame:
    """Return four categorical columns, each with several hundred levels that encode three columns of ``X``."""
    codes = (X[:, 0:12:3] * 49 + X[:, 1:12:3] * 7 + X[:, 2:12:3]).astype(int)
    return pandas.DataFrame(codes, columns=COLUMN_NAMES[:4]).map("level {}".format)
