"""Generate line.csv: 100 evenly spaced x from 0 to 1, and y = 2x + 1 plus noise of variance 0.01."""

from pathlib import Path

import numpy as np

x = np.linspace(0, 1, 100)
y = 2 * x + 1 + np.random.default_rng(0).normal(0, 0.1, len(x))
np.savetxt(Path(__file__).with_name("line.csv"), np.c_[x, y], fmt="%.6f", delimiter=",", header="x,y", comments="")
