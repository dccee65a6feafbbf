"""Synthetic features, with a target for each kind of model."""

import numpy as np

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 3))
WEIGHT = rng.uniform(0.1, 3, 300)
SCORE = X @ [1, -0.5, 0.25]
VALUES = SCORE + rng.normal(size=300)
BINARY_LABELS = np.where(VALUES > 0, "yes", "no")
MULTICLASS_LABELS = np.array(["a", "b", "c"])[np.digitize(VALUES, [-0.7, 0.7])]
COUNTS = rng.poisson(np.exp(SCORE)).astype(float)
