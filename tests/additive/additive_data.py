"""Generated tables with known curves and pairs."""

import numpy as np
import pandas as pd

LEVELS = np.array(list("abcdef"))


def make_table(row_count, seed=0):
    """Return features, the true score, and a generator. The true pairs are ``u:v`` and ``x:kind``."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({name: rng.normal(size=row_count) for name in ("x", "z", "u", "v", "gaps")})
    table["count"] = rng.integers(0, 6, row_count)
    table["kind"] = rng.choice(LEVELS, row_count)
    table.loc[rng.random(row_count) < 0.1, "gaps"] = np.nan
    score = np.sin(2 * table.x) + np.tanh(table.z) + table.gaps.isna() / 2 + table["count"] % 2 / 2
    score += 0.7 * table.u * table.v + 0.8 * (table.kind == "a") * table.x
    return table, score.to_numpy(), rng


def add_text(table, rng):
    words = np.array(["good", "bad", *(f"word{index}" for index in range(40))])
    return table.assign(note=[" ".join(rng.choice(words, 7)) for _ in range(len(table))])


def to_dense(matrix):
    return matrix.toarray() if hasattr(matrix, "toarray") else np.asarray(matrix)


def compute_basis_columns(model, table):
    """Return the solver's columns from the features that predictions use, which share no code with the kernels."""
    basis = model.fit.additive.basis
    return to_dense(model.transform(table)) @ basis.to_features(np.eye(basis.parameter_count)).T


def get_pair_labels(model):
    return [term.label for term in model.encoder.terms if term.type_tag == "pair"]
