"""`trace`: a table of every update of a first-order run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import DataError, OptionError, format_option
from schuss.experiments.dispatch import accept_function
from schuss.experiments.in_memory import build_in_memory_network, build_in_memory_problem, load_block
from schuss.experiments.options import TRACE_DEFAULTS, TRACE_OPTIONS, check_supported_options
from schuss.experiments.recording import RunOutcome
from schuss.experiments.result import STANDARDIZED_NOTE, Experiment
from schuss.experiments.tracing.base import TracedModel, build_table, get_batch_size
from schuss.experiments.tracing.function import TracedFunction
from schuss.experiments.tracing.linear import TracedLinearModel
from schuss.experiments.tracing.network import TracedNetwork
from schuss.features.matrices import InputData
from schuss.features.targets import VectorArgument
from schuss.functions import arguments
from schuss.options import POSITIVE_INTEGER, Settings, check_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from schuss.plots.figures import AxesLike

MAX_PARAMETERS = 10_000
MAX_TABLE_VALUES = 5 * 10**6
MAX_PLOTTED_PARAMETERS = 12

HIDDEN_SIZE = 2
"""The default network of a trace is small enough to check by hand."""

NETWORK_NOTE = "w1[j][x] is the weight from x to unit j of layer 1, and b1[j] its bias. An index of size 1 is omitted."

FUNCTION_OPTIONS = [name for name in TRACE_OPTIONS if name in arguments.OPTIONS]

NOTE_BY_LINK = {
    "identity": "error is the target minus the prediction.",
    "log": "error is the target minus the prediction.",
    "proportion": "error is the target minus the prediction.",
    "logit": "prediction is the probability of {}, and error is its target, 0 or 1, minus that.",
    "margin": "prediction is the score of {}, and error is its target, -1 or 1, minus that.",
}


class Trace(Experiment):
    """The result of `schuss.trace`, with a row of `table` for each update."""

    def __init__(
        self, title: str, table: dict[str, Array], notes: Sequence[str], initial_values: dict[str, float]
    ) -> None:
        super().__init__(title, table, notes)
        self._initial_values = initial_values

    def plot(self, *, ax: "AxesLike" = None) -> "Figure":
        """Return a Matplotlib figure of the parameters after each update; of many, those that changed the most."""
        from schuss.plots import figures, runs

        histories = {name: np.append(value, self.table[name]) for name, value in self._initial_values.items()}
        changes = {name: np.nan_to_num(abs(values[-1] - values[0])) for name, values in histories.items()}
        plotted_names = sorted(changes, key=lambda name: -changes[name])[:MAX_PLOTTED_PARAMETERS]
        figure, (panel,) = figures.create_panels(1, ax, column_count=1)
        plotted_histories = {name: values for name, values in histories.items() if name in plotted_names}
        handles = runs.draw_parameter_history(panel, plotted_histories)
        legend_title = ""
        if len(histories) > MAX_PLOTTED_PARAMETERS:
            legend_title = f"The {MAX_PLOTTED_PARAMETERS} of {len(histories):,} parameters that changed the most"
        figures.add_legend(figure, None if ax is None else panel, handles, legend_title)
        return figure


def _trace_function(
    gradient: Callable[..., Any],
    theta0: Any,
    data: Any = (),
    loss: Callable[..., Any] | None = None,
    *,
    limit: int = 1000,
    **options: Any,
) -> Trace:
    """Do what `trace` does, for the arguments of `schuss.minimize`."""
    arguments.check_option_names(options, FUNCTION_OPTIONS, "trace on a function")
    check_value("limit", limit, POSITIVE_INTEGER)
    settings = _parse_settings(options)
    model = TracedFunction(*arguments.build_operator(gradient, theta0, data, loss), settings)
    return _run_trace(model, limit, "a function", [], other_remedy="")


@accept_function(_trace_function)
def trace(data: InputData, target: VectorArgument = None, *, limit: int = 1000, **options: Any) -> Trace:
    """Train, and record each update: its rows, prediction, error, gradient, learning rate and new parameters.

    The defaults match a calculation by hand: one epoch of SGD, a row at a time, in order, unstandardized and
    unpenalized. The steps are taken by the same kernels that train a model. With ``model="mlp"`` the network has
    by default two hidden units in float64, and its parameters are named like ``w1[unit][input]`` and ``b1[unit]``.

    ``trace(gradient, theta0, data, loss, **options)`` traces `schuss.minimize`, without predictions and errors.

    Parameters
    ----------
    data, target, **options
        As for `schuss.train`. The rows must fit in memory.
    limit
        The run is truncated after this many updates.

    Returns
    -------
    Trace
        Its ``table`` has ``step``, ``epoch``, ``rows`` (counted from 1), ``prediction``, ``error``, ``gradient_w``,
        ``gradient_b``, ``learning_rate``, ``w``, ``b`` and, on small data, the ``loss`` over all rows after the update.
        Several features give ``w[name]``. With larger batches, ``rows``, ``prediction`` and ``error`` hold arrays.

    Examples
    --------
    >>> import schuss
    >>> schuss.trace([[1], [2]], [2, 3], learning_rate=0.1, epochs=2).table["w"]
    array([0.4   , 1.12  , 1.144 , 1.1152])
    """
    check_value("limit", limit, POSITIVE_INTEGER)
    check_supported_options(options, TRACE_OPTIONS, "trace")
    settings = _parse_settings(options)
    encoder, block = load_block(data, target, settings, "trace")
    model: TracedModel
    if settings.model == "mlp":
        network = build_in_memory_network(encoder, block, settings)
        loss = network.setup.problem.base.loss
        model = TracedNetwork(encoder, network, settings)
    else:
        in_memory = build_in_memory_problem(encoder, block, settings)
        loss = in_memory.problem.loss
        model = TracedLinearModel(encoder, in_memory, settings)
    classes = encoder.classes
    subject = f"the class {classes[1]}" if classes is not None and len(classes) == 2 else "the row's true class"
    notes = [NOTE_BY_LINK[loss.link].format(subject)]
    if settings.model == "mlp":
        notes.append(NETWORK_NOTE)
    if settings.standardize:
        notes.append(STANDARDIZED_NOTE)
    other_remedy = f", or set {format_option('standardize', True)}"
    return _run_trace(model, limit, f"the {loss.name} loss of {encoder.target_name}", notes, other_remedy)


def _parse_settings(options: dict[str, Any]) -> Settings:
    """Return the settings with the defaults of a trace, or raise `OptionError` if they name no optimizer."""
    settings = Settings.parse(TRACE_DEFAULTS | options)
    if settings.optimizer == "auto" and settings.learning_rate == "auto":
        raise OptionError(f"trace needs a first-order optimizer, such as {format_option('optimizer', 'sgd')}.")
    if settings.model != "mlp":
        return settings
    if settings.optimizer == "auto" and settings.learning_rate != "backtracking":
        settings = settings.replace(optimizer="sgd")  # as for a linear model
    # These stay implicit, so that the layers and the precision of a given network take precedence.
    if "dtype" not in options:
        settings = dataclasses.replace(settings, dtype="float64")
    if "hidden_sizes" not in options and isinstance(settings.initial, str | None):
        settings = dataclasses.replace(settings, hidden_sizes=HIDDEN_SIZE)
    return settings


def _run_trace(model: TracedModel, limit: int, subject: str, notes: list[str], other_remedy: str) -> Trace:
    """Return the trace of ``model``. ``other_remedy`` continues the advice that follows a divergence."""
    updates, outcome = model.record_updates(_limit_updates(limit, model.parameter_count, get_batch_size(model)))
    if outcome is RunOutcome.TRUNCATED:
        notes = [*notes, f"The run was truncated after {len(updates):,} updates."]
    if outcome is RunOutcome.DIVERGED:
        notes = [*notes, f"The run diverged. Lower {format_option('learning_rate')}{other_remedy}."]
    assert model.config.optimizer is not None
    title = f"Each update of {model.config.optimizer.name} on {subject}"
    initial_values = zip(model.get_parameter_names(), model.get_values(model.initial_params).tolist(), strict=True)
    return Trace(title, build_table(model, updates), notes, dict(initial_values))


def _limit_updates(limit: int, parameter_count: int, batch_size: int) -> int:
    """Return how many updates the table can hold, or raise `DataError` if there are too many parameters."""
    if parameter_count > MAX_PARAMETERS:
        raise DataError(
            f"trace shows up to {MAX_PARAMETERS:,} parameters, not {parameter_count:,}. "
            f"Trace a smaller model, for example with fewer {format_option('features')}."
        )
    return max(1, min(limit, MAX_TABLE_VALUES // (2 * parameter_count + 3 * batch_size)))
