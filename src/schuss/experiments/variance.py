"""`gradient_variance`: the variance of a batch's gradient, sampled and exact."""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option
from schuss.experiments.dispatch import accept_function
from schuss.experiments.gradient_samplers import GradientSampler, LinearGradientSampler, NetworkGradientSampler
from schuss.experiments.in_memory import ROW_WORK, build_in_memory_network, build_in_memory_problem, load_block
from schuss.experiments.options import VARIANCE_OPTIONS, check_supported_options
from schuss.experiments.result import STANDARDIZED_NOTE, Experiment
from schuss.features.matrices import InputData
from schuss.features.targets import VectorArgument
from schuss.functions import arguments
from schuss.options import POSITIVE_INTEGER, Constraint, Settings, check_value
from schuss.solvers.config import SolverConfig
from schuss.solvers.initialization import initialize_parameters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from schuss.plots.figures import AxesLike

type BatchSizes = int | str | Iterable[int | str] | None

MAX_DEFAULT_BATCH_SIZES = 12
EXACT_CURVE_POINTS = 60

SAMPLE_COUNT = Constraint("an integer of at least 2", lambda value: POSITIVE_INTEGER.accepts(value) and value >= 2)


class GradientVariance(Experiment):
    """The result of `schuss.gradient_variance`, with a row of `table` for each batch size."""

    def __init__(
        self, title: str, table: dict[str, Array], notes: list[str], row_count: int, row_variance: float, is_exact: bool
    ) -> None:
        super().__init__(title, table, notes)
        self._row_count = row_count
        self._row_variance = row_variance
        self._is_exact = is_exact

    def plot(self, *, ax: "AxesLike" = None) -> "Figure":
        """Return a Matplotlib figure of the measured and the exact variance against the batch size."""
        from schuss.plots import figures, runs

        batch_sizes = self.table["batch_size"]
        exact_sizes = np.unique(np.geomspace(batch_sizes.min(), batch_sizes.max(), EXACT_CURVE_POINTS).round())
        exact_variances = _compute_batch_variance(exact_sizes, self._row_count, self._row_variance)
        figure, (panel,) = figures.create_panels(1, ax, column_count=1)
        handles = runs.draw_variance(
            panel, batch_sizes, self.table["variance"], self.table["standard_error"], exact_sizes, exact_variances
        )
        if not self._is_exact:
            handles[0].set_label("expected")
        figures.add_legend(figure, None if ax is None else panel, handles)
        return figure


def _measure_function_variance(
    gradient: Callable[..., Any],
    theta0: Any,
    data: Any = (),
    loss: Callable[..., Any] | None = None,
    batch_sizes: BatchSizes = None,
    *,
    samples: int | None = None,
    **options: Any,
) -> GradientVariance:
    """Do what `gradient_variance` does, for the arguments of `schuss.minimize`. ``loss`` is not called."""
    arguments.check_option_names(options, ["seed"], "gradient_variance on a function")
    requested_sizes = _parse_sampling_arguments(batch_sizes, samples)
    seed = Settings.parse(options).seed
    operator, params = arguments.build_operator(gradient, theta0, data, loss)
    if not operator.data:
        raise OptionError(f"gradient_variance needs rows to draw batches from, as {format_option('data')}.")

    def compute_gradient(row_indices: Array) -> Array:
        return operator.compute_gradient(params, operator.take_rows(row_indices))

    sampler = GradientSampler(compute_gradient, np.arange(operator.row_count), params.size + ROW_WORK)
    return _measure_variance(sampler, "a function", requested_sizes, samples, seed)


@accept_function(_measure_function_variance)
def gradient_variance(
    data: InputData,
    target: VectorArgument = None,
    batch_sizes: BatchSizes = None,
    *,
    samples: int | None = None,
    **options: Any,
) -> GradientVariance:
    """Measure the variance of a batch's gradient: its mean squared distance from the full gradient.

    For ``B`` of ``N`` rows, sampled without replacement, the exact value is ``(N - B) / (B * (N - 1))`` times the
    population variance of the rows' gradients, summed over the parameters.

    ``gradient_variance(gradient, theta0, data, batch_sizes=...)`` measures a function of `schuss.minimize`.

    Parameters
    ----------
    data, target, **options
        As for `schuss.train`. The gradients are taken at ``initial``: by default zeros, or a network's random initial
        weights. The rows must fit in memory.
    batch_sizes
        Integers, or ``"all"``. By default, powers of 2 from 1 to all rows.
    samples
        The number of batches of each size. By default 2,000, and fewer for sizes that are slow to read.

    Returns
    -------
    GradientVariance
        Its ``table`` has ``batch_size``, ``variance``, ``expected``, ``standard_error`` and ``samples``.

    Examples
    --------
    >>> import schuss
    >>> schuss.gradient_variance([[1], [2]], [2, 3], [1, 2], standardize=False).table["expected"]
    array([17.,  0.])
    """
    check_supported_options(options, VARIANCE_OPTIONS, "gradient_variance")
    requested_sizes = _parse_sampling_arguments(batch_sizes, samples)
    settings = Settings.parse(options)
    encoder, block = load_block(data, target, settings, "gradient_variance")
    sampler: GradientSampler
    if settings.model == "mlp":
        network = build_in_memory_network(encoder, block, settings)
        problem = network.setup.problem.base
        sampler = NetworkGradientSampler(network)
    else:
        settings = Settings.parse({"initial": "zeros"} | options)
        in_memory = build_in_memory_problem(encoder, block, settings)
        problem = in_memory.problem
        params = initialize_parameters(problem, settings.initial, SolverConfig.from_settings(settings, None))
        sampler = LinearGradientSampler(in_memory, params)
    subject = f"the {problem.loss.name} loss of {encoder.target_name}"
    result = _measure_variance(sampler, subject, requested_sizes, samples, settings.seed)
    if settings.standardize:
        result.notes.append(STANDARDIZED_NOTE)
    return result


def _measure_variance(
    sampler: GradientSampler, subject: str, batch_sizes: list[int | str] | None, sample_count: int | None, seed: int
) -> GradientVariance:
    """Return the result for the gradients of ``sampler``. ``subject`` names the loss in the title."""
    row_count = sampler.row_count
    sizes = _resolve_batch_sizes(batch_sizes, row_count)
    rng = np.random.default_rng(seed)
    squared_errors = [sampler.sample_squared_errors(size, sample_count, rng) for size in sizes.tolist()]
    row_variance, measured_row_count = sampler.compute_row_variance(rng)
    table = {
        "batch_size": sizes,
        "variance": np.array([errors.mean() for errors in squared_errors]),
        "expected": _compute_batch_variance(sizes, row_count, row_variance),
        "standard_error": np.array([errors.std(ddof=1) / math.sqrt(len(errors)) for errors in squared_errors]),
        "samples": np.array([len(errors) for errors in squared_errors]),
    }
    notes = [f"The squared norm of the full gradient, without the penalty's, is {sampler.squared_norm:.6g}."]
    is_exact = measured_row_count == row_count
    if not is_exact:
        notes.append(f"expected is estimated from the gradients of {measured_row_count:,} random rows.")
    title = f"Variance of the batch gradient of {subject}, {row_count:,} rows"
    return GradientVariance(title, table, notes, row_count, row_variance, is_exact)


def _parse_sampling_arguments(batch_sizes: BatchSizes, sample_count: int | None) -> list[int | str] | None:
    """Check both arguments, and return the batch sizes as a list, or None for the default."""
    check_value("samples", sample_count, SAMPLE_COUNT, (None,))
    if batch_sizes is None:
        return None
    sizes: list[int | str] = (
        [batch_sizes] if isinstance(batch_sizes, str) or not isinstance(batch_sizes, Iterable) else list(batch_sizes)
    )
    if not sizes:
        raise OptionError(f"{format_option('batch_sizes')} is an empty list, so there is nothing to measure.")
    for size in sizes:
        check_value("batch_sizes", size, POSITIVE_INTEGER, ("all",))
    return sizes


def _resolve_batch_sizes(sizes: list[int | str] | None, row_count: int) -> Array:
    """Return distinct integers of at most ``row_count``, in the order of ``sizes``."""
    if sizes is None:
        exponent_step = 1 + row_count.bit_length() // MAX_DEFAULT_BATCH_SIZES
        sizes = [*(2**exponent for exponent in range(0, row_count.bit_length(), exponent_step)), "all"]
    return np.array(list(dict.fromkeys(row_count if size == "all" else min(int(size), row_count) for size in sizes)))


def _compute_batch_variance(batch_sizes: Array, row_count: int, row_variance: float) -> Array:
    """Return the variance of a batch's mean, with the finite population correction."""
    variance: Array = (row_count - batch_sizes) / (batch_sizes * max(row_count - 1.0, 1.0)) * row_variance
    return variance
