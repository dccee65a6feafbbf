"""The interface between `schuss.trace` and a kind of model, and the table that is built from it."""

import math
from typing import Protocol

import numpy as np
from scipy.special import expit

from schuss.backends.queries import DataFit
from schuss.data.blocks import Array
from schuss.experiments.recording import RunOutcome, Update
from schuss.experiments.result import make_column
from schuss.formulas.links import apply_inverse_link
from schuss.formulas.multinomial import compute_softmax
from schuss.solvers.config import SolverConfig

MAX_LOSS_WORK = 10**8
"""The ``loss`` column takes a pass for each update, and is omitted if those would read more values than this."""


class TracedModel(Protocol):
    """A model and its run. ``params`` are as the solver holds them; the table shows one value for each name."""

    config: SolverConfig
    initial_params: Array
    row_count: int
    parameter_count: int

    loss_work: float
    """The number of values that `compute_objective` reads, or infinity if there is no loss."""

    def get_parameter_names(self) -> list[str]: ...

    def record_updates(self, max_update_count: int) -> tuple[list[Update], RunOutcome]:
        """Return the first ``max_update_count`` updates of the run, and how it ended."""

    def get_values(self, params: Array) -> Array:
        """Return the value of each named parameter."""

    def compute_gradient(self, params: Array, row_indices: Array) -> Array:
        """Return the objective's derivative on some rows with respect to each named parameter."""

    def describe_batch(self, params: Array, row_indices: Array) -> dict[str, Array]:
        """Return the columns that have a value for each row of a batch."""

    def compute_objective(self, params: Array) -> float: ...


def get_batch_size(model: TracedModel) -> int:
    return min(model.config.batch_size or model.row_count, model.row_count)


@np.errstate(all="ignore")
def build_table(model: TracedModel, updates: list[Update]) -> dict[str, Array]:
    """Return the columns of `Trace.table`."""
    iterates = [model.initial_params, *(update.params for update in updates)]
    batches = [(params, update.row_indices) for params, update in zip(iterates, updates, strict=False)]
    batch_size = get_batch_size(model)
    steps = np.arange(len(updates))
    table = {"step": steps + 1, "epoch": steps // math.ceil(model.row_count / batch_size) + 1}

    descriptions = [model.describe_batch(*batch) for batch in batches]
    for name in descriptions[0]:
        cells = [description[name] for description in descriptions]
        table[name] = np.concatenate(cells) if batch_size == 1 else make_column(cells)

    names = model.get_parameter_names()
    gradients = np.array([model.compute_gradient(*batch) for batch in batches])
    table |= {f"gradient_{name}": column for name, column in zip(names, gradients.T, strict=True)}
    table["learning_rate"] = np.array([update.learning_rate for update in updates])
    table |= dict(zip(names, np.array(list(map(model.get_values, iterates[1:]))).T, strict=True))
    if len(updates) * model.loss_work <= MAX_LOSS_WORK:
        table["loss"] = np.array(list(map(model.compute_objective, iterates[1:])))
    return table


def describe_predictions(data_fit: DataFit, row_indices: Array, scores: Array, targets: Array) -> dict[str, Array]:
    """Return the ``rows``, ``prediction`` and ``error`` of a batch. ``scores`` has shape (rows, outputs)."""
    link = data_fit.loss.link
    if link == "logit":
        predictions = compute_softmax(scores) if data_fit.is_multinomial else expit(scores)
    else:
        predictions = apply_inverse_link(scores, link)
    if data_fit.output_count > 1:
        predictions = predictions[np.arange(len(targets)), targets.astype(int)]
        targets = np.ones(len(targets))
    else:
        predictions = predictions[:, 0]
        targets = 2 * targets - 1 if link == "margin" else targets
    return {"rows": row_indices.astype(int) + 1, "prediction": predictions, "error": targets - predictions}
