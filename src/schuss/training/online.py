"""Online SGD outside the training loop, for calls on as little as one row, such as the estimators' ``partial_fit``.

`fit_linear_model` builds a problem, an executor and a result in each call, at a cost proportional to the feature count.
An `OnlineSession` keeps the learner and its statistics between calls, so that a call costs only its rows' non-zeros.
"""

import math
import time
from dataclasses import dataclass

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.queries import DataFit, TargetTransform
from schuss.data.blocks import Array, Block
from schuss.formulas.loss_selection import select_loss
from schuss.formulas.losses import Loss
from schuss.formulas.shuffling import generate_epoch_keys
from schuss.options import Settings
from schuss.problem.construction import check_targets
from schuss.problem.objective import Objective
from schuss.problem.statistics import create_identity_scaling
from schuss.solvers.first_order.online import OnlineLearner
from schuss.solvers.first_order.online_scaling import RunningScaling
from schuss.solvers.state import EpochRecord
from schuss.training.result import FitResult


@dataclass(frozen=True, eq=False, repr=False)
class OnlineSession:
    """An `OnlineLearner` and the statistics of the rows that it has seen. Its model is in user units."""

    learner: OnlineLearner
    scaling: RunningScaling

    def run_epoch(self, block: Block, seed: int | None) -> EpochRecord:
        """Take one step on each row of ``block``, which must be finite. A ``seed`` of None disables shuffling."""
        start_time = time.perf_counter()
        learner = self.learner
        loss = self.scaling.loss
        operator = CpuOperator(block)
        target_transform = learner.data_fit.target_transform
        targets = operator.get_target_vectors(target_transform)
        rows = operator.transform_targets(target_transform).rows
        if type(loss).check_targets is not Loss.check_targets:
            # A few counts may all be 0, although the whole stream may not.
            check_targets(loss, targets.target.min(), targets.target.max() or np.finfo(float).tiny)
        mean_loss = 0.0
        rate = 0.0
        if len(rows):
            scaling, total_weight = self.scaling.add_rows(operator, rows, targets.weight)
            keys = None if seed is None or len(rows) == 1 else generate_epoch_keys(seed, 0, learner.step, 1)
            loss_sum, rate = learner.run_pass(operator, scaling, keys)
            mean_loss = loss_sum / total_weight
        return EpochRecord(1, learner.step, block.row_count, time.perf_counter() - start_time, mean_loss, rate)


def _compute_initial_intercept(block: Block, loss: Loss) -> float:
    """Return the score that predicts the weighted mean of a regression target, or 0 if there is none."""
    assert block.target is not None
    mean = float(np.average(block.target, weights=block.weight))
    if loss.link == "proportion":
        return math.log(mean / (1 - mean)) if 0 < mean < 1 else 0.0
    if loss.link != "log":
        return mean
    return math.log(mean) if mean > 0 else 0.0


def start_online_session(
    first_block: Block,
    settings: Settings,
    classes: Array | None,
    initial: tuple[Array, Array] | None,
    previous: FitResult | OnlineSession | None,
    step: int,
) -> OnlineSession:
    """Return a session on the unstandardized objective of ``settings``. It takes no step on ``first_block``.

    Parameters
    ----------
    initial
        The coefficients and the intercept. By default they are 0, except that a regression starts at the mean target.
    previous
        The source of the feature statistics and of the step count, if it has statistics.
    step
        The number of rows seen so far, otherwise.
    """
    loss = select_loss(settings, classes is not None)
    feature_count = first_block.X.shape[1]
    summary = None
    row_count = 0
    weight_unit = 1.0
    if isinstance(previous, FitResult) and previous.column_summary is not None:
        summary = previous.column_summary
        row_count = step = previous.row_count
        weight_unit = previous.objective_spec.target_transform.weight_unit
    elif isinstance(previous, OnlineSession) and previous.scaling.summary is not None:
        summary = previous.scaling.summary
        row_count = previous.scaling.row_count
        step = previous.learner.step
        weight_unit = previous.scaling.objective.target_transform.weight_unit

    target_transform = TargetTransform(
        0 if classes is None else len(classes),
        class_weights=tuple(settings.class_weight.values()) if settings.class_weight else None,
        weight_unit=weight_unit,
    )
    objective = Objective(
        target_transform,
        float(settings.alpha),
        float(settings.l1_ratio),
        bool(settings.fit_intercept),
        *create_identity_scaling(feature_count),
    )
    params = np.zeros((DataFit(loss, target_transform).output_count, feature_count + 1))
    if initial is not None:
        params[:, :-1], params[:, -1] = initial
    elif classes is None and objective.fit_intercept:
        params[:, -1] = _compute_initial_intercept(first_block, loss)
    learner = OnlineLearner(loss, objective, params, step)
    return OnlineSession(learner, RunningScaling(loss, objective, summary, row_count))
