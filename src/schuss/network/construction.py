"""Build a network's problem, solver configuration and initial state, for a first fit or for an update."""

import dataclasses
import math
from typing import NamedTuple, cast

import numpy as np

from schuss.backends.executor import Executor
from schuss.backends.queries import Holdout
from schuss.data.block_store import get_memory_budget
from schuss.data.blocks import Array, BlockSource
from schuss.errors import OptionError, ResourceError, format_option
from schuss.features.encoder import Encoder
from schuss.formulas.losses import NegativeBinomial, Perceptron
from schuss.formulas.optimizers import AdamW, Optimizer
from schuss.formulas.schedules import Constant
from schuss.network import defaults
from schuss.network.architecture import Architecture, Layer
from schuss.network.initialization import convert_layers, draw_layers, parse_layers
from schuss.network.input_fitting import find_numeric_features, fit_input_encoding
from schuss.network.operator import NetworkConfig
from schuss.network.problem import NetworkProblem
from schuss.network.result import Network
from schuss.network.solver import needs_full_gradient, select_schedule
from schuss.options import Settings
from schuss.parallel import count_cores
from schuss.problem.construction import build_problem
from schuss.problem.problem import Problem
from schuss.solvers.config import SolverConfig
from schuss.solvers.state import TrainingState
from schuss.training.dispersion import fit_dispersion
from schuss.training.result import FitResult
from schuss.training.update import build_update_config, build_update_problem

STATE_COPY_COUNT = 10
"""Training holds about this many vectors of the parameters' size."""


class NetworkSetup(NamedTuple):
    """What a run starts from. The schedule of ``config`` is resolved."""

    problem: NetworkProblem
    config: SolverConfig
    state: TrainingState


def prepare_first_fit(
    executor: Executor, settings: Settings, encoder: Encoder, holdouts: tuple[Holdout, ...]
) -> NetworkSetup:
    """Return the setup that ``settings`` describe on the rows that ``holdouts`` leave, with every default resolved."""
    if settings.loss == NegativeBinomial.name and settings.dispersion is None:
        settings = dataclasses.replace(settings, dispersion=_estimate_dispersion(executor, settings, holdouts))
    alpha = 0.0 if isinstance(settings.alpha, str) else float(settings.alpha)
    base = build_problem(executor, dataclasses.replace(settings, alpha=alpha), encoder.classes, holdouts)
    if isinstance(base.loss, Perceptron):
        raise OptionError(
            f"{format_option('model', 'mlp')} cannot use the perceptron loss, whose minimum is a network of zeros. "
            f"Use {format_option('loss', 'hinge')} or {format_option('loss', 'log_loss')}."
        )
    numeric_features = find_numeric_features(encoder, base)
    shape = defaults.DataShape(base.row_count, len(numeric_features), executor.feature_count - len(numeric_features))
    initial_network = getattr(getattr(settings.initial, "fit", None), "network", None)
    if initial_network is None:
        layers = (
            None if settings.initial is None or _is_text(settings.initial, "random") else parse_layers(settings.initial)
        )
        bin_count = settings.bin_count
        if isinstance(bin_count, str):
            has_bins = layers is None and defaults.has_default_bins(settings)
            bin_count = defaults.choose_bin_count(shape) if has_bins else 0
        inputs = fit_input_encoding(base, numeric_features, int(bin_count), bool(settings.standardize))
        architecture = Architecture(
            dense_count=len(inputs.columns),
            embedding_count=shape.sparse_count,
            hidden_sizes=_get_hidden_sizes(settings, layers) or defaults.choose_hidden_sizes(shape),
            output_count=base.data_fit.output_count,
            activation=settings.activation,
            dtype=settings.dtype,
        )
        _check_memory(architecture, settings)
    else:
        _check_initial_model(settings, encoder, initial_network)
        inputs = initial_network.inputs
        architecture = initial_network.architecture
        layers = initial_network.layers
    layers = (
        draw_layers(base, architecture, inputs, settings.seed)
        if layers is None
        else convert_layers(base, architecture, layers)
    )
    state = TrainingState(architecture.pack_layers(layers)[None])

    config = _build_solver_config(settings, base)
    assert config.optimizer is not None
    is_automatic = defaults.is_automatic(settings)
    dropout = 0.0
    weight_decay = config.optimizer.get_weight_decay()
    has_moving_average = False
    if is_automatic:
        weight_decay = defaults.choose_weight_decay(count_steps_per_epoch(config, base.row_count))
    if is_automatic and not _needs_full_gradient(base, config):
        dropout = 0.0 if encoder.classes is None else defaults.CLASSIFIER_DROPOUT
        has_moving_average = "average" not in settings.explicit_options
    network = Network(architecture, inputs, state.params[0], 0.0, 1.0, dropout, weight_decay, has_moving_average)
    if is_automatic and config.schedule == "auto":
        rate = defaults.choose_learning_rate(count_shards(base, settings))
        config = dataclasses.replace(config, schedule=Constant(rate))
    return _assemble_setup(base, network, config, settings, state)


def prepare_update(
    executor: Executor, settings: Settings, previous: FitResult, holdouts: tuple[Holdout, ...]
) -> NetworkSetup:
    """Return the setup that continues ``previous``. Each new level or word starts with an embedding of zeros."""
    network = previous.network
    assert network is not None
    _check_same_architecture(settings, network, "updated")
    base = build_update_problem(executor, settings, previous, holdouts)
    base.check_rows()  # the inputs are clipped, which would hide an infinite value
    config = build_update_config(settings, previous)
    inputs = network.inputs.pad_features(executor.feature_count)
    architecture = dataclasses.replace(network.architecture, embedding_count=len(inputs.sparse_scales))
    new_count = architecture.stored_count - network.architecture.stored_count

    def append_zeros(array: Array) -> Array:
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, new_count)])

    state = dataclasses.replace(previous.state, params=append_zeros(previous.state.params))
    state.first_order = state.first_order.map_arrays(append_zeros)
    state.clear_outcome()
    network = dataclasses.replace(network, architecture=architecture, inputs=inputs)
    return _assemble_setup(base, network, config, settings, state)


def count_shards(problem: Problem, settings: Settings) -> int:
    """Return the number of shards that take their steps side by side in local SGD, or 1 without a cluster."""
    # An executor on a cluster is its own source, with a block for each shard.
    return 1 if settings.cluster is None else len(cast("BlockSource", problem.executor).block_sizes)


def count_steps_per_epoch(config: SolverConfig, row_count: int) -> int:
    return math.ceil(row_count / (config.batch_size or row_count))


def _assemble_setup(
    base: Problem, network: Network, config: SolverConfig, settings: Settings, state: TrainingState
) -> NetworkSetup:
    """Return the setup, in which an explicit ``dropout`` or ``weight_decay`` replaces that of ``network``."""
    dropout = network.dropout if isinstance(settings.dropout, str) else float(settings.dropout)
    weight_decay = network.weight_decay if isinstance(settings.weight_decay, str) else float(settings.weight_decay)
    needs_full_pass = _needs_full_gradient(base, config)
    if dropout and needs_full_pass:
        raise OptionError(
            f"{format_option('dropout', dropout)} needs mini-batches, but these steps use the exact gradient over all "
            f"rows. Set {format_option('dropout', 0)}, or use 'sgd' or 'adam' on smaller batches."
        )
    if weight_decay and config.schedule == "backtracking":
        raise OptionError(
            f"{format_option('learning_rate', 'backtracking')} minimizes the objective, of which "
            f"{format_option('weight_decay')} is no part. Use {format_option('alpha')} instead."
        )
    has_moving_average = network.has_moving_average and not needs_full_pass
    if network.has_moving_average:
        config = dataclasses.replace(config, average_from=state.step if has_moving_average else -1)
    thread_count = 1 if settings.cluster is not None else settings.threads or count_cores()
    network_config = NetworkConfig(
        architecture=network.architecture,
        inputs=network.inputs,
        alpha=base.objective.alpha,
        dropout=dropout,
        weight_decay=weight_decay,
        has_moving_average=has_moving_average,
        seed=config.seed,
        thread_count=thread_count,
    )
    problem = NetworkProblem(base, network_config)
    if config.schedule == "auto":
        config = dataclasses.replace(config, schedule=select_schedule(problem, config, state.params))
    return NetworkSetup(problem, config, state)


def _estimate_dispersion(executor: Executor, settings: Settings, holdouts: tuple[Holdout, ...]) -> float:
    """Return the negative binomial's dispersion under the linear model, since a network's residuals understate it."""
    problem = build_problem(executor, dataclasses.replace(settings, alpha="auto"), None, holdouts)
    params = np.zeros(problem.shape)
    params[:, -1] = problem.initial_model.intercept
    loss = fit_dispersion(problem, params, int(settings.seed))[0].loss
    assert isinstance(loss, NegativeBinomial)
    return loss.dispersion


def _needs_full_gradient(base: Problem, config: SolverConfig) -> bool:
    is_one_block = base.executor.is_resident and base.executor.block_count == 1
    return needs_full_gradient(config, base.row_count, is_one_block)


def _build_solver_config(settings: Settings, base: Problem) -> SolverConfig:
    """Return the configuration, with AdamW for the automatic optimizer and a batch size that suits the rows."""
    optimizer: Optimizer | str = AdamW(weight_decay=0.0) if defaults.is_automatic(settings) else settings.optimizer
    shard_row_count = base.row_count // count_shards(base, settings)
    batch_size = defaults.choose_batch_size(shard_row_count) if settings.batch_size == "auto" else settings.batch_size
    return SolverConfig.from_settings(
        dataclasses.replace(settings, optimizer=optimizer, batch_size=batch_size), base.loss
    )


def _is_text(value: object, text: str) -> bool:
    """Return whether ``value`` is ``text``. Comparing an array with it would give an array."""
    return isinstance(value, str) and value == text


def _get_hidden_sizes(settings: Settings, layers: list[Layer] | None) -> tuple[int, ...]:
    """Return the sizes that ``hidden_sizes`` or the initial ``layers`` give, or an empty tuple if neither does."""
    if not isinstance(settings.hidden_sizes, str):
        return tuple(np.atleast_1d(settings.hidden_sizes).tolist())
    return () if layers is None else tuple(len(layer.biases) for layer in layers[:-1])


def _check_memory(architecture: Architecture, settings: Settings) -> None:
    """Raise `ResourceError` if training would need more than the default memory budget for the parameters alone."""
    byte_count = STATE_COPY_COUNT * architecture.stored_count * np.dtype(architecture.dtype).itemsize
    budget = max(get_memory_budget(settings), get_memory_budget(Settings()))
    if byte_count > budget:
        raise ResourceError(
            f"Training a network of {architecture.parameter_count:,} parameters needs {byte_count / 1e9:,.1f} GB, "
            f"and the memory budget is {budget / 1e9:,.1f} GB. Use smaller {format_option('hidden_sizes')} than "
            f"{list(architecture.hidden_sizes)}, or fewer features."
        )


def _check_initial_model(settings: Settings, encoder: Encoder, network: Network) -> None:
    """Raise `OptionError` unless the model in ``initial`` has the features, classes and layers of this fit."""
    initial_encoder = settings.initial.encoder
    has_same_classes = np.array_equal(initial_encoder.classes, encoder.classes)  # type: ignore[arg-type]
    if not has_same_classes or initial_encoder.feature_names != encoder.feature_names:
        raise OptionError(
            f"The network in {format_option('initial')} has other features or classes than this data. "
            "To continue it on new rows, use its update method."
        )
    _check_same_architecture(settings, network, "continued")


def _check_same_architecture(settings: Settings, network: Network, verb: str) -> None:
    """Raise `OptionError` if an explicit option contradicts the layers of ``network``."""
    architecture = network.architecture
    sizes = _get_hidden_sizes(settings, None) or architecture.hidden_sizes
    pairs = {
        "hidden_sizes": (list(sizes), list(architecture.hidden_sizes)),
        "activation": (settings.activation, architecture.activation),
        "dtype": (settings.dtype, architecture.dtype),
        "bin_count": (settings.bin_count, "auto"),
    }
    for name in settings.explicit_options.intersection(pairs):
        value, expected = pairs[name]
        if value != expected:
            raise OptionError(
                f"A trained network keeps its inputs and layers, so it cannot be {verb} with "
                f"{format_option(name, value)}. Leave the option out, or train a new model."
            )
