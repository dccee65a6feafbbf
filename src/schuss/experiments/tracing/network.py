"""The trace of a multilayer perceptron."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.executor import BlockResult, EpochTask
from schuss.backends.queries import OptimizerState, UpdateConfig
from schuss.data.blocks import Array
from schuss.experiments.in_memory import InMemoryNetwork, compute_network_scores
from schuss.experiments.recording import RunOutcome, Update, UpdateRecorder
from schuss.experiments.tracing.base import describe_predictions
from schuss.features.encoder import Encoder
from schuss.network.fit import run_network
from schuss.network.operator import NetworkConfig, NetworkOperator
from schuss.network.problem import NetworkProblem, NetworkTask
from schuss.options import Settings


class _RecordingOperator(NetworkOperator):
    """Calls the epoch kernel for one batch at a time, and records each result."""

    def __init__(self, operator: CpuOperator, config: NetworkConfig, recorder: UpdateRecorder) -> None:
        super().__init__(operator, config)
        self._recorder = recorder

    def run_in_order(
        self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, orders: Array
    ) -> Array:
        return self._recorder.run_batches(super().run_in_order, config, state, step, rates, orders)


@dataclass(frozen=True, eq=False, repr=False)
class _RecordingTask(NetworkTask):
    recorder: UpdateRecorder

    def __call__(self, operator: CpuOperator, block_index: int, state: OptimizerState, step: int) -> BlockResult:
        return self.task(_RecordingOperator(operator, self.config, self.recorder), block_index, state, step)


class _RecordingProblem(NetworkProblem):
    def __init__(self, problem: NetworkProblem, recorder: UpdateRecorder) -> None:
        super().__init__(problem.base, problem.config)
        self._recorder = recorder

    def run_epochs(
        self, task: EpochTask, state: OptimizerState, step: int, finished_block_count: int
    ) -> Iterator[BlockResult]:
        recording_task = _RecordingTask(task, self.config, self._recorder)
        return self.base.executor.run_epochs(recording_task, state, step, finished_block_count)


class TracedNetwork:
    """A `TracedModel` that shows each layer's units in turn: a unit's weights, and then its bias."""

    def __init__(self, encoder: Encoder, in_memory: InMemoryNetwork, settings: Settings) -> None:
        self._encoder = encoder
        self._in_memory = in_memory
        self._settings = settings
        self._problem = in_memory.setup.problem
        self._architecture = self._problem.config.architecture
        self.config = in_memory.setup.config
        self.initial_params = in_memory.setup.state.params
        self.row_count = self._problem.row_count
        self.parameter_count = self._architecture.parameter_count
        self.loss_work = self.row_count * in_memory.estimate_row_work()

    def get_parameter_names(self) -> list[str]:
        """Return names such as ``w1[2][age]`` and ``b1[2]``, for unit 2 of layer 1."""
        classes = self._encoder.classes
        labels: list[Sequence[object]] = [self._get_input_names()]
        labels += [range(1, size + 1) for size in self._architecture.hidden_sizes]
        labels.append([""] if classes is None or self._architecture.output_count == 1 else list(classes))
        subscripts = [[f"[{label}]" for label in each] if len(each) > 1 else [""] for each in labels]
        names = []
        for layer in range(1, len(subscripts)):
            for unit in subscripts[layer]:
                names += [*(f"w{layer}{unit}{source}" for source in subscripts[layer - 1]), f"b{layer}{unit}"]
        return names

    def _get_input_names(self) -> list[str]:
        """Return the name of each dense input, and then of each sparse one."""
        inputs = self._problem.config.inputs
        feature_names = self._encoder.feature_names
        bin_numbers = np.arange(len(inputs.columns)) - inputs.columns.searchsorted(inputs.columns)
        dense_names = [
            f"{feature_names[feature]} bin {bin_number}" if bin_number else feature_names[feature]
            for feature, bin_number in zip(inputs.numeric_features[inputs.columns], bin_numbers, strict=True)
        ]
        return [*dense_names, *(feature_names[feature] for feature in inputs.sparse_features)]

    def record_updates(self, max_update_count: int) -> tuple[list[Update], RunOutcome]:
        recorder = UpdateRecorder(self.row_count, max_update_count)
        setup = self._in_memory.setup
        setup = setup._replace(problem=_RecordingProblem(setup.problem, recorder), state=setup.state.copy())
        settings = self._settings.replace(progress=False)
        return recorder.record_run(lambda observe: run_network(setup, settings, observe=observe))

    def get_values(self, params: Array) -> Array:
        layers = self._architecture.unpack_layers(params.reshape(-1))
        return np.concatenate([np.column_stack([weights.T, biases]).reshape(-1) for weights, biases in layers])

    def compute_gradient(self, params: Array, row_indices: Array) -> Array:
        penalty_gradient = self._problem.config.alpha * params * self._architecture.create_weight_mask()
        return self.get_values(self._in_memory.compute_batch_gradient(params, row_indices) + penalty_gradient)

    def describe_batch(self, params: Array, row_indices: Array) -> dict[str, Array]:
        data_fit = self._problem.base.data_fit
        operator = self._in_memory.operator
        scores = compute_network_scores(self._problem.config, operator, data_fit, params, row_indices)
        targets = operator.transform_targets(data_fit.target_transform).target
        return describe_predictions(data_fit, row_indices, scores, targets[row_indices])

    def compute_objective(self, params: Array) -> float:
        return self._problem.compute_value(params).objective
