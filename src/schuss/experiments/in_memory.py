"""Problems on one block in host memory, whose rows an experiment can select individually."""

import copy
from collections.abc import Callable
from typing import NamedTuple

from schuss.backends.block_operator import BlockOperator
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.local_executor import LocalExecutor
from schuss.backends.queries import DataFit
from schuss.data.blocks import Array, Block, BlockSource, MemorySource
from schuss.errors import DataError, OptionError, format_option
from schuss.features.constraints import resolve_constraints
from schuss.features.datasets import open_training_data
from schuss.features.encoder import Encoder
from schuss.features.matrices import InputData
from schuss.features.targets import VectorArgument
from schuss.formulas.loss_selection import infer_task
from schuss.network.construction import NetworkSetup, prepare_first_fit
from schuss.network.defaults import check_network_options
from schuss.network.operator import NetworkConfig, NetworkOperator
from schuss.network.result import Network
from schuss.options import Settings
from schuss.problem.construction import build_problem
from schuss.problem.problem import Problem
from schuss.training.hyperparameters import estimate_hyperparameters

ROW_WORK = 30
"""The cost of evaluating one row's loss, in values read."""


class InMemoryProblem(NamedTuple):
    """A problem, and the operator of all its rows. ``stored_params`` are as `ParameterTransform.to_stored` returns."""

    problem: Problem
    operator: CpuOperator

    def estimate_row_work(self) -> float:
        """Return the mean cost of evaluating a row, in values read."""
        block = self.operator.block
        return (block.entry_count / block.row_count + ROW_WORK) * self.problem.data_fit.output_count

    def compute_scores(self, stored_params: Array, row_indices: Array) -> Array:
        """Return the scores of some rows, offset included, with shape (rows, outputs)."""
        return compute_linear_scores(self.operator, self.problem.data_fit, stored_params, row_indices)

    def compute_batch_gradient(self, stored_params: Array, row_indices: Array) -> Array:
        """Return the mean gradient of the weighted loss over some rows, in centered coordinates."""
        _, _, gradient_sum, _ = self.operator.run_forward_pass(self.problem.data_fit, stored_params, row_indices)
        return self.problem.transform.gradient_from_stored(gradient_sum / len(row_indices))


class InMemoryNetwork(NamedTuple):
    """The setup of a network's run, and the operator of all its rows."""

    setup: NetworkSetup
    operator: CpuOperator

    def estimate_row_work(self) -> float:
        """Return the mean cost of evaluating a row, in values read."""
        architecture = self.setup.problem.config.architecture
        embedding_work = self.operator.row_entries * architecture.hidden_sizes[0] if architecture.embedding_count else 0
        return architecture.embedding_offset + embedding_work + ROW_WORK

    def compute_batch_gradient(self, params: Array, row_indices: Array) -> Array:
        """Return the mean gradient of the weighted loss over some rows, without dropout."""
        problem = self.setup.problem
        operator = NetworkOperator(self.operator, problem.config)
        _, gradient_sum = operator.compute_loss_and_gradient(problem.base.data_fit, params, row_indices)
        return gradient_sum / len(row_indices)


def compute_linear_scores(
    operator: BlockOperator, data_fit: DataFit, stored_params: Array, row_indices: Array
) -> Array:
    """Return a linear model's scores of some rows, offset included, with shape (rows, outputs)."""
    scores = operator.compute_scores(row_indices, stored_params)
    offset = operator.transform_targets(data_fit.target_transform).offset
    return scores if offset is None else scores + offset[row_indices, None]


def compute_network_scores(
    config: NetworkConfig, operator: CpuOperator, data_fit: DataFit, params: Array, row_indices: Array
) -> Array:
    """Return a network's scores of some rows as the loss sees them: offset included, in the target's training units."""
    network = Network(
        architecture=config.architecture,
        inputs=config.inputs,
        params=params[0],
        target_center=0.0,
        target_unit=1.0,
        dropout=config.dropout,
        weight_decay=config.weight_decay,
        has_moving_average=config.has_moving_average,
    )
    offset = operator.transform_targets(data_fit.target_transform).offset
    X = operator.block.take_rows(row_indices).X
    return network.compute_scores(X, network.sparse_coef, None if offset is None else offset[row_indices])


def get_in_memory_block(source: BlockSource, settings: Settings) -> Block | None:
    """Return the rows of ``source`` if they are one block that this process trains on with the CPU."""
    is_local = isinstance(source, MemorySource) and settings.device == "cpu" and settings.cluster is None
    return source.load_block(0) if is_local else None


def load_block(
    data: InputData, target: VectorArgument, settings: Settings, function_name: str
) -> tuple[Encoder, Block]:
    """Read and encode ``data``. Raise `DataError` if it does not fit in memory."""
    check_family(settings, function_name)
    with open_training_data(data, target, settings, infer_task(settings)) as (encoder, source):
        block = get_in_memory_block(source, settings)
    if block is None:
        raise DataError(
            f"{function_name} needs the rows in memory. Give fewer rows, or a larger {format_option('memory')}."
        )
    return encoder, block


def check_family(settings: Settings, function_name: str) -> None:
    """Raise `OptionError` unless first-order optimizers train ``settings.model`` with these options."""
    if settings.model not in ("linear", "mlp"):
        raise OptionError(
            f"{function_name} does not support {format_option('model', settings.model)}. Use 'linear' or 'mlp'."
        )
    check_network_options(settings, settings.model)


def build_in_memory_problem(encoder: Encoder, block: Block, settings: Settings) -> InMemoryProblem:
    executor = LocalExecutor(MemorySource(block), CpuOperator)
    problem = build_problem(executor, settings, encoder.classes, (), constraints=resolve_constraints(encoder, settings))
    problem.check_rows()
    problem, _ = estimate_hyperparameters(problem, settings)
    return InMemoryProblem(problem, CpuOperator(block))


def build_in_memory_network(encoder: Encoder, block: Block, settings: Settings) -> InMemoryNetwork:
    executor = LocalExecutor(MemorySource(block), CpuOperator)
    setup = prepare_first_fit(executor, settings, encoder, ())
    setup.problem.check_rows()
    return InMemoryNetwork(setup, CpuOperator(block))


def replace_operator(problem: Problem, block: Block, operator_factory: Callable[[Block, int], CpuOperator]) -> Problem:
    """Return a copy of ``problem`` that runs on one thread, with the operator that ``operator_factory`` builds."""
    result = copy.copy(problem)
    result.executor = LocalExecutor(MemorySource(block), operator_factory)
    return result
