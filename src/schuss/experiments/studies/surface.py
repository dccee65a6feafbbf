"""The objective of a two-parameter model on a grid, for the contours under the paths of a comparison."""

from collections.abc import Callable, Sequence

import numpy as np

from schuss.data.blocks import Array
from schuss.experiments.studies.base import LossSurface, Run

MARGIN = 0.2

MAX_STABLE_LOSS_RATIO = 10
"""The grid need not cover a run whose loss rose by more than this multiple of its initial loss."""

MAX_SURFACE_LOSS_RATIO = 1e3
"""The surface is clipped at this multiple of the initial loss, since higher values make its spline oscillate."""

MAX_PATH_UPDATES = 2000
"""A path has a point for every update of the epochs that end within this many, and then one for each epoch."""


def count_detailed_epochs(steps: Array) -> int:
    """Return how many epochs of a path have a point for every update. ``steps`` is the history's column."""
    return int(np.searchsorted(steps, MAX_PATH_UPDATES, "right")) - 1


def compute_loss_surface(
    runs: Sequence[Run],
    compute_loss: Callable[[float, float], float],
    optimum: Array | None,
    parameter_names: list[str],
    grid_size: int,
) -> LossSurface:
    """Return a surface that covers the initial points, the ``optimum`` and the stable runs."""
    paths = [run.path if _is_stable(run) else run.path[:1] for run in runs if run.path is not None]
    points = np.vstack(paths if optimum is None else [*paths, optimum])
    lower = points.min(axis=0)
    upper = points.max(axis=0)
    # The last two terms keep the range from being empty.
    margin = MARGIN * (upper - lower) + 1e-6 * np.abs(upper) + (upper == lower)
    xs, ys = np.linspace(lower - margin, upper + margin, grid_size).T
    with np.errstate(all="ignore"):
        losses = np.array([[compute_loss(x, y) for y in ys] for x in xs])
    finite_losses = losses[np.isfinite(losses)]
    max_loss = MAX_SURFACE_LOSS_RATIO * max(map(_get_loss_scale, runs))
    max_loss = min(max_loss, finite_losses.max()) if len(finite_losses) else max_loss
    return LossSurface(
        xs, ys, np.where(np.isfinite(losses), losses.clip(max=max_loss), max_loss), optimum, parameter_names
    )


def _get_loss_scale(run: Run) -> float:
    """Return the initial loss or, for a user's function with negative values, the largest magnitude below it."""
    losses = run.history["loss"]
    return float(max(abs(losses[0]), -np.nanmin(losses))) or 1.0


def _is_stable(run: Run) -> bool:
    is_bounded = run.history["loss"].max() <= MAX_STABLE_LOSS_RATIO * _get_loss_scale(run)
    return run.stop_reason is not None and bool(is_bounded)
