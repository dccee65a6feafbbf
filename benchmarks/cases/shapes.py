"""Generated problems that cross rows, columns, sparsity, skew, correlation, classes, loss and penalty.

A seed determines a problem. Every trait is drawn independently of the others, so fresh seeds give fresh shapes.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from benchmarks.reference.objective import MARGIN_LOSSES, Objective

STORAGES = {"dense": 0.4, "sparse": 0.3, "one-hot": 0.3}
LOSSES = {"log_loss": 0.45, "squared_error": 0.25, "poisson": 0.12, "squared_hinge": 0.09, "hinge": 0.09}
L1_RATIOS = {0.0: 0.6, 0.5: 0.12, 1.0: 0.28}
CLASS_COUNTS = {2: 0.6, 3: 0.1, 5: 0.1, 10: 0.1, 20: 0.1}
ENTRY_RANGES = {"dense": (2e5, 4e6), "sparse": (5e4, 1e6), "one-hot": (5e4, 6e5)}
"""The stored values of a problem with one output. They are divided by the square root of the number of outputs."""

ROWS_PER_COLUMN_RANGES = {"dense": (0.05, 5000), "sparse": (0.02, 300), "one-hot": (0.5, 500)}
FACTOR_COUNT = 10
"""The common factors of correlated dense columns, and the topics of correlated sparse ones."""

SCORE_DEVIATIONS = {"poisson": 0.8, "squared_error": 2.0}
CLASS_SCORE_DEVIATION = 2.5


class Shape(NamedTuple):
    """The traits of a problem.

    ``skew`` is the exponent of Zipf's law for the frequencies of sparse columns, or for the variances of dense ones.
    ``correlation`` is the fraction of a dense column's variance that is common, or of sparse entries that follow their
    row's topic. ``strength`` is ``alpha * row_count`` under L2, and otherwise the fraction of the least ``alpha`` that
    makes every coefficient 0.
    """

    storage: str
    row_count: int
    column_count: int
    row_entry_count: int
    dtype: str
    skew: float
    correlation: float
    loss: str
    class_count: int
    l1_ratio: float
    strength: float

    def describe(self) -> str:
        """Return the traits on one line."""
        entries = "" if self.storage == "dense" else f", {self.row_entry_count} a row"
        classes = f" of {self.class_count} classes" if self.class_count > 2 else ""
        penalty = {0.0: "L2", 0.5: "elastic net", 1.0: "L1"}[self.l1_ratio]
        return (
            f"{self.storage} {self.dtype} {self.row_count:,} x {self.column_count:,}{entries}, skew {self.skew:g}, "
            f"correlation {self.correlation:g}, {self.loss}{classes}, {penalty} {self.strength:g}"
        )


def _draw_option[Option](rng: np.random.Generator, probabilities: dict[Option, float]) -> Option:
    return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def draw_shape(seed: int) -> Shape:
    """Return the traits of the problem ``seed``."""
    rng = np.random.default_rng([seed, 0])
    storage = _draw_option(rng, STORAGES)
    loss = _draw_option(rng, LOSSES)
    class_count = _draw_option(rng, CLASS_COUNTS) if loss in MARGIN_LOSSES else 0
    # No peer minimizes the hinge under L1, or the squared hinge under an elastic net.
    l1_ratio = 0.0 if loss == "hinge" else _draw_option(rng, L1_RATIOS)
    l1_ratio = math.ceil(l1_ratio) if loss == "squared_hinge" else l1_ratio
    entry_count = _draw_log_uniform(rng, *ENTRY_RANGES[storage]) / math.sqrt(class_count if class_count > 2 else 1)
    rows_per_column = _draw_log_uniform(rng, *ROWS_PER_COLUMN_RANGES[storage])
    if storage == "dense":
        column_count = row_entry_count = round(math.sqrt(entry_count / rows_per_column))
        row_count = round(entry_count / column_count)
    else:
        row_entry_count = round(_draw_log_uniform(rng, *((8, 100) if storage == "sparse" else (3, 15))))
        row_count = round(entry_count / row_entry_count)
        column_count = max(round(row_count / rows_per_column), 5 * row_entry_count)
    return Shape(
        storage=storage,
        row_count=row_count,
        column_count=column_count,
        row_entry_count=row_entry_count,
        dtype=str(rng.choice(["float32", "float64", "float64"])),
        skew=float(rng.choice([0, 0.5, 1])),
        correlation=float(rng.choice([0, 0.5, 0.9])),
        loss=loss,
        class_count=class_count,
        l1_ratio=float(l1_ratio),
        strength=float(rng.choice([0.1, 0.03, 0.01] if l1_ratio else [0.1, 1, 1, 10])),
    )


def _draw_columns(rng: np.random.Generator, shape: Shape, topics: np.ndarray, column_count: int) -> np.ndarray:
    """Return a Zipf-distributed column index for each of ``topics``. A topic has its own order of the columns."""
    weights = np.arange(1.0, column_count + 1) ** -shape.skew
    ranks = rng.choice(column_count, topics.shape, p=weights / weights.sum())
    in_topic = np.minimum(ranks - ranks % FACTOR_COUNT + topics, column_count - 1)
    indices = np.where(rng.random(topics.shape) < shape.correlation, in_topic, ranks)
    return rng.permutation(column_count)[indices]


def _generate_dense(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Return normal columns with common factors, and with a mean variance of 1."""
    loadings = rng.normal(size=(FACTOR_COUNT, shape.column_count)) * math.sqrt(shape.correlation / FACTOR_COUNT)
    X = rng.normal(size=(shape.row_count, shape.column_count)) * math.sqrt(1 - shape.correlation)
    X += rng.normal(size=(shape.row_count, FACTOR_COUNT)) @ loadings
    variances = rng.permutation(np.arange(1.0, shape.column_count + 1) ** -shape.skew)
    return X * np.sqrt(variances / variances.mean())


def _generate_sparse(rng: np.random.Generator, shape: Shape) -> Any:
    """Return word counts: either as they are, or as tf-idf rows of unit norm."""
    lengths = 1 + rng.poisson(rng.gamma(3, (shape.row_entry_count - 1) / 3, shape.row_count))
    rows = np.repeat(np.arange(shape.row_count, dtype=np.int32), lengths)
    columns = _draw_columns(rng, shape, rng.integers(FACTOR_COUNT, size=shape.row_count)[rows], shape.column_count)
    X = sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), (shape.row_count, shape.column_count))
    if rng.random() < 0.5:
        X.data = np.log1p(X.data) * (1 + np.log(shape.row_count / np.bincount(X.indices)[X.indices]))
        X.data /= np.repeat(sparse.linalg.norm(X, axis=1), np.diff(X.indptr))
    else:
        X.data = np.log2(1 + X.data)
    return X


def _generate_one_hot(rng: np.random.Generator, shape: Shape) -> Any:
    """Return one dense column, and categories of very unequal numbers of levels."""
    topics = rng.integers(FACTOR_COUNT, size=shape.row_count)
    extra_level_count = shape.column_count - 2 * shape.row_entry_count + 1
    level_counts = 2 + rng.multinomial(extra_level_count, rng.dirichlet(np.full(shape.row_entry_count - 1, 0.4)))
    blocks = [sparse.csr_matrix(rng.normal(size=(shape.row_count, 1)))]
    for level_count in level_counts:
        levels = _draw_columns(rng, shape, topics, level_count)
        entries = np.ones(shape.row_count), levels, np.arange(shape.row_count + 1)
        blocks.append(sparse.csr_matrix(entries, (shape.row_count, level_count)))
    return sparse.hstack(blocks, format="csr")


GENERATORS = {"dense": _generate_dense, "sparse": _generate_sparse, "one-hot": _generate_one_hot}


def _generate_target(rng: np.random.Generator, shape: Shape, X: Any) -> np.ndarray:
    """Return noisy targets of a linear model. Under an L1 penalty, only a tenth of its coefficients are not 0."""
    coef = rng.normal(size=(shape.column_count, shape.class_count if shape.class_count > 2 else 1))
    if shape.l1_ratio:
        coef *= rng.permutation(shape.column_count)[:, None] <= shape.column_count // 10
    scores = X @ coef
    scores -= scores.mean(axis=0)
    scores *= SCORE_DEVIATIONS.get(shape.loss, CLASS_SCORE_DEVIATION) / scores.std()
    if shape.loss == "squared_error":
        return scores[:, 0] + rng.normal(3, 1, shape.row_count)
    if shape.loss == "poisson":
        return rng.poisson(np.exp(scores[:, 0].clip(max=4))).astype(float)
    if shape.class_count == 2:
        return (scores[:, 0] + rng.logistic(size=shape.row_count) > 2 * rng.random()).astype(int)
    labels = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    labels[: shape.class_count] = np.arange(shape.class_count)
    return labels


def _compute_max_alpha(shape: Shape, X: Any, y: np.ndarray) -> float:
    """Return the least ``alpha`` at which the L1 term makes every coefficient 0."""
    residuals = np.eye(shape.class_count)[y] if shape.class_count else y
    gradient = X.T @ (residuals - residuals.mean(axis=0)) / len(y)
    return float(np.abs(gradient).max()) * (4 if shape.loss == "squared_hinge" else 1) / shape.l1_ratio


def generate_objective(seed: int) -> Objective:
    """Return the problem with the traits ``draw_shape(seed)``."""
    shape = draw_shape(seed)
    rng = np.random.default_rng([seed, 1])
    X = GENERATORS[shape.storage](rng, shape).astype(shape.dtype)
    y = _generate_target(rng, shape, X)
    alpha = shape.strength * (_compute_max_alpha(shape, X, y) if shape.l1_ratio else 1 / shape.row_count)
    return Objective(X, y, shape.loss, alpha, shape.l1_ratio)
