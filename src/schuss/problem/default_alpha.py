"""The penalty strength under ``alpha="auto"``."""

from schuss.backends.block_operator import BlockOperator
from schuss.backends.executor import Executor
from schuss.backends.queries import TargetTransform
from schuss.backends.summaries import TargetSummary
from schuss.formulas.losses import Loss, Poisson, Tweedie
from schuss.options import Settings

# Least squares is not penalized by default within both of these limits.
MAX_UNPENALIZED_FEATURES = 100
MIN_UNPENALIZED_ROWS_PER_FEATURE = 2


def choose_default_alpha(
    executor: Executor, settings: Settings, loss: Loss, target_transform: TargetTransform, targets: TargetSummary
) -> float:
    """Return a penalty with the weight of one row, which is usually ``1 / row_count``.

    ``targets`` summarizes the stored targets and weights. Weights that sum to more than the number of rows count as
    frequencies.
    """
    is_legacy = settings.defaults_version < 2
    row_count = targets.row_count if is_legacy else max(targets.row_count, targets.moments.weight)
    feature_count = executor.feature_count
    is_overdetermined = (
        feature_count <= MAX_UNPENALIZED_FEATURES and row_count >= MIN_UNPENALIZED_ROWS_PER_FEATURE * feature_count
    )
    if loss.name in ("mse", "squared_error") and is_overdetermined and not settings.l1_ratio:
        return 0.0
    if is_legacy:
        return 1 / row_count
    mean = float(targets.moments.mean)
    if isinstance(loss, Tweedie):
        # The loss scales with this power of the target's unit.
        return float(mean ** (2 - loss.power)) / row_count
    if isinstance(loss, Poisson) and mean * row_count < targets.row_count:
        # Each positive row holds at least one event. A smaller total means that the targets are rates.
        positive_count = executor.map_reduce(_count_positive_targets, target_transform)
        return min(1 / row_count, mean / positive_count)
    return 1 / row_count


def _count_positive_targets(operator: BlockOperator, target_transform: TargetTransform) -> int:
    """Return the number of rows of positive weight whose target is positive."""
    targets = operator.transform_targets(target_transform)
    return int((targets.target[targets.rows] > 0).sum())
