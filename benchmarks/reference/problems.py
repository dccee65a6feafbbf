"""Seeded random problems for the sweep.

Tests refer to problems by seed, so the number and order of the random draws must not change.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from benchmarks.reference.objective import LOG_LINK_LOSSES, MARGIN_LOSSES, RESIDUAL_LOSSES

# Trait -> value -> relative frequency.
TRAITS: dict[str, dict[Any, float]] = {
    "loss": dict.fromkeys(MARGIN_LOSSES + RESIDUAL_LOSSES + LOG_LINK_LOSSES, 1) | {"log_loss": 3},
    "classes": {2: 4, 3: 1, 5: 1},
    "penalty": {"none": 1, "l2": 2, "l1": 1, "elastic": 1},
    "shape": {"tall": 110, "square": 45, "wide": 40, "long": 4, "very wide": 1},
    "columns": {"normal": 3, "shifted": 2, "mostly zero": 2, "one-hot": 2},
    "collinearity": {"none": 3, "correlated": 1, "near": 1, "exact": 1},
    "scale": {"unit": 2, "common": 1, "mixed": 1},
    "rows": {"even": 4, "uneven": 1},
    "balance": {"even": 3, "skewed": 1},
    "weights": {"none": 5, "counts": 1, "uneven": 2},
    "storage": {"dense": 1, "csr": 1},
    "dtype": {"float64": 1, "float32": 1},
    "standardize": {True: 1, False: 1},
    "fit_intercept": {True: 5, False: 1},
    "offset": {False: 7, True: 1},
}


class Problem(NamedTuple):
    """The arguments of ``schuss.train``, and the sampled values of `TRAITS`."""

    X: Any
    y: np.ndarray
    options: dict[str, Any]
    traits: dict[str, Any]


def generate_problem(seed: int) -> Problem:
    """Return the problem determined by ``seed``."""
    rng = np.random.default_rng(seed)
    traits = {name: _sample_trait(rng, frequencies) for name, frequencies in TRAITS.items()}
    if traits["loss"] not in MARGIN_LOSSES:
        traits["classes"] = None
    elif traits["shape"] == "very wide":
        traits["classes"] = 2
    X = _generate_features(rng, traits)
    y = _generate_target(rng, X, traits)
    log_scales = {"unit": 0.0, "common": rng.uniform(-8, 8), "mixed": rng.uniform(-8, 8, X.shape[1])}
    feature_scale = 10 ** log_scales[traits["scale"]]
    X = (X * feature_scale).astype(traits["dtype"])
    if traits["storage"] == "csr":
        X = sparse.csr_array(X)
    options = {name: traits[name] for name in ("loss", "standardize", "fit_intercept")}
    options |= _sample_penalty_options(rng, traits, feature_scale)
    options |= _sample_row_options(rng, traits, y)
    options |= _sample_loss_options(rng, traits["loss"], y)
    return Problem(X, y, options, traits)


def _sample_trait(rng: np.random.Generator, frequencies: dict[Any, float]) -> Any:
    """Return a key of ``frequencies``, with probability proportional to its value."""
    weights = np.array(list(frequencies.values()))
    index = rng.choice(len(frequencies), p=weights / weights.sum())
    return list(frequencies)[index]


def _generate_features(rng: np.random.Generator, traits: dict[str, Any]) -> np.ndarray:
    """Return a dense float64 matrix with the shape, column type, collinearity and row norms in ``traits``."""
    base_size = rng.integers(15, 50)
    shapes = {
        "tall": (rng.integers(100, 1500), rng.integers(1, 25)),
        "square": (base_size + rng.integers(0, base_size // 2), base_size),
        "wide": (base_size, base_size + rng.integers(5, 50)),
        "long": (rng.integers(20_000, 40_000), rng.integers(5, 25)),
        "very wide": (rng.integers(100, 400), rng.integers(2000, 2200)),
    }
    row_count, feature_count = shapes[traits["shape"]]
    X = rng.normal(size=(row_count, feature_count))
    if traits["collinearity"] == "correlated":
        X = 0.1 * X + rng.normal(size=(row_count, 2)) @ rng.normal(size=(2, feature_count))
    if traits["columns"] == "shifted":
        X += 10 ** rng.uniform(-1, 3, feature_count)
    elif traits["columns"] == "mostly zero":
        X *= rng.random(X.shape) < rng.uniform(0.01, 0.3, feature_count)
    elif traits["columns"] == "one-hot" and feature_count > 3:
        level_count = feature_count - min(feature_count // 3, 10)
        frequencies = 1 / np.arange(1, level_count + 1)
        X[:, :level_count] = rng.multinomial(1, frequencies / frequencies.sum(), row_count)
    if traits["collinearity"] in ("near", "exact") and feature_count > 1:
        noise_std = 10 ** rng.uniform(-4, -2) * X[:, -2].std()
        noise = noise_std * rng.normal(size=row_count) * (X[:, -2] != 0)
        X[:, -1] = X[:, -2] + noise * (traits["collinearity"] == "near")
    if traits["rows"] == "uneven":
        X *= rng.lognormal(0, 1.5, (row_count, 1))
    return X


def _generate_target(rng: np.random.Generator, X: np.ndarray, traits: dict[str, Any]) -> np.ndarray:
    """Return noisy targets of a linear model. The "skewed" trait gives rare classes, low counts or heavy tails."""
    row_count, feature_count = X.shape
    loss = traits["loss"]
    is_skewed = traits["balance"] == "skewed"
    true_coef = rng.normal(size=(feature_count, traits["classes"] or 1))
    true_coef *= rng.random((feature_count, 1)) < max(0.1, 8 / feature_count)
    scores = (X - X.mean(axis=0)) @ true_coef
    scores *= 10 ** rng.uniform(-0.5, 0.7) / (scores.std() or 1)
    if loss in MARGIN_LOSSES:
        if is_skewed:
            scores[:, 0] += 3 + 2 * scores.std()
        y = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
        y[: traits["classes"]] = range(traits["classes"])  # every class occurs
        return y
    target_scale = 1.0 if traits["scale"] == "unit" else 10 ** rng.uniform(-8, 8)
    if loss in RESIDUAL_LOSSES:
        noise = rng.standard_t(2 if is_skewed else 30, row_count) * 10 ** rng.uniform(-2, 0.3)
        return (scores[:, 0] + noise + rng.normal(0, 5)) * target_scale
    intercept = -3 if is_skewed else rng.uniform(0, 3)
    mean = np.exp(np.clip(scores[:, 0] / 2, -5, 5) + intercept)
    if loss == "gamma":
        return rng.gamma(0.5 if is_skewed else 3, mean) * target_scale
    counts = rng.poisson(mean).astype(np.float64)
    counts[0] += 1  # at least one count is positive
    return counts if loss == "poisson" else rng.gamma(counts) * target_scale


def _sample_penalty_options(rng: np.random.Generator, traits: dict[str, Any], feature_scale: Any) -> dict[str, Any]:
    """Return the ``alpha`` and ``l1_ratio`` options."""
    if traits["penalty"] == "none":
        return {"alpha": 0.0}
    l1_ratio = {"l2": 0.0, "l1": 1.0, "elastic": rng.uniform(0.1, 0.9)}[traits["penalty"]]
    alpha = 10 ** rng.uniform(-4, -1) if l1_ratio else 10 ** rng.uniform(-6, 0)
    if traits["scale"] == "common" and not traits["standardize"] and rng.random() < 0.5:
        # Without this rescaling, the penalty is nearly always negligible or dominant.
        alpha *= feature_scale ** (1 if l1_ratio else 2)
    use_auto_alpha = not l1_ratio and rng.random() < 0.3
    return {"alpha": "auto" if use_auto_alpha else float(alpha), "l1_ratio": l1_ratio}


def _sample_row_options(rng: np.random.Generator, traits: dict[str, Any], y: np.ndarray) -> dict[str, Any]:
    """Return the ``weight`` and ``offset`` options, where ``traits`` has them."""
    row_count = len(y)
    options = {}
    if traits["weights"] != "none":
        if traits["weights"] == "counts":
            weight = rng.integers(0, 4, row_count).astype(np.float64)
        else:
            weight = rng.lognormal(0, 2.5, row_count)
        weight[:5] = np.maximum(weight[:5], 1)  # the first five rows contain every class
        options["weight"] = weight * 10 ** rng.uniform(-3, 3)
    if traits["offset"] and traits["classes"] in (None, 2):
        offset_scale = y.std() if traits["loss"] in RESIDUAL_LOSSES else 1
        options["offset"] = rng.normal(0, offset_scale, row_count) / 2
    return options


def _sample_loss_options(rng: np.random.Generator, loss: str, y: np.ndarray) -> dict[str, Any]:
    """Return the ``epsilon``, ``quantile`` or ``power`` option, if ``loss`` has one."""
    if loss in ("huber", "epsilon_insensitive", "squared_epsilon_insensitive") and rng.random() < 0.5:
        return {"epsilon": y.std() * 10 ** rng.uniform(-2, 0)}
    if loss == "quantile":
        return {"quantile": rng.uniform(0.05, 0.95)}
    if loss == "tweedie":
        return {"power": rng.uniform(1.1, 1.9)}
    return {}
