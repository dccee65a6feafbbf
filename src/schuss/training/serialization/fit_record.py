"""The saved form of a `FitResult`: the ``fit`` record of a model file, and all its arrays.

Where a field declares a ``name``, that is its key in the file. Besides those of the state, the arrays are ``coef``,
``intercept``, ``center``, ``scale`` and ``frozen``, and optionally ``penalty_factors``, ``signs``, ``columns``,
``curvature.NAME`` and ``path.NAME``.
"""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from schuss.backends.queries import TargetTransform
from schuss.backends.summaries import ColumnSummary, Moments
from schuss.data.large_arrays import stack_vectors
from schuss.formulas.formula import Formula
from schuss.formulas.links import ModelLink, TargetFunction, get_model_link
from schuss.formulas.losses import Loss
from schuss.formulas.optimizers import Optimizer
from schuss.formulas.schedules import Schedule
from schuss.problem.objective import Objective
from schuss.schema import build_field_error, check_array, check_field, parse_record
from schuss.solvers.config import MissingOption, ScheduleSetting, SolverConfig
from schuss.training.curvature import CurvatureSummary
from schuss.training.result import FitResult
from schuss.training.serialization.fields import (
    MAX_INT64,
    Count,
    JsonObject,
    NamedArrays,
    NonNegativeFloat,
    PositiveCount,
    PositiveFloat,
    UnitFloat,
    add_prefix,
    select_prefix,
    to_json_object,
)
from schuss.training.serialization.state_record import state_from_dict, state_to_dict


class FormulaRecord(msgspec.Struct):
    """A loss, optimizer or schedule. ``settings`` is None for a user's own, of which only the name is saved."""

    name: str
    settings: dict[str, float] | None


class TargetTransformRecord(msgspec.Struct):
    class_count: Count = msgspec.field(name="classes")
    center: float
    unit: PositiveFloat
    class_weights: tuple[NonNegativeFloat, ...] | None
    weight_unit: PositiveFloat
    function: TargetFunction | None = None


class PenaltyRecord(NamedTuple):
    alpha: NonNegativeFloat
    l1_ratio: UnitFloat
    fit_intercept: bool


class ColumnTotalsRecord(NamedTuple):
    """The scalars of a `ColumnSummary`. The array ``columns`` stacks its moments."""

    weight: PositiveFloat
    entry_count: Count


class ConfigRecord(msgspec.Struct):
    optimizer: FormulaRecord | None
    schedule: FormulaRecord | Literal["auto", "backtracking"] | None
    batch_size: PositiveCount | None
    shuffle: bool | int
    seed: Annotated[int, msgspec.Meta(ge=0)]
    average_from: Annotated[int, msgspec.Meta(ge=-1, lt=MAX_INT64)]
    missing_options: tuple[MissingOption, ...] = msgspec.field(name="missing")
    # Format 1 lacks the following fields.
    warmup_steps: Count = 0
    max_gradient_norm: PositiveFloat | None = None


class FitRecord(msgspec.Struct):
    loss: FormulaRecord
    loss_name: str
    link: ModelLink
    row_count: PositiveCount = msgspec.field(name="rows")
    objective: float
    mean_loss: float
    explained: float | None
    options: dict[str, str | bool]
    rounds: Count | None
    target_transform: TargetTransformRecord = msgspec.field(name="labels")
    penalty: PenaltyRecord
    config: ConfigRecord = msgspec.field(name="method")
    column_totals: ColumnTotalsRecord | None = msgspec.field(name="columns")
    state: dict[str, Any]
    """A `StateRecord`, which is parsed after migration."""
    # Format 1 lacks the following fields.
    null_loss: float | None = None
    null_intercept: list[float] | None = None
    estimated_options: tuple[str, ...] = ()
    progressive_metrics: dict[str, int | float] | None = None


def fit_to_dict(fit: FitResult) -> tuple[JsonObject, NamedArrays]:
    """Return the record and the arrays that store ``fit``."""
    objective = fit.objective_spec
    transform = objective.target_transform
    state_record, arrays = state_to_dict(fit.state)
    arrays |= {
        "coef": fit.coef,
        "intercept": fit.intercept,
        "center": objective.center,
        "scale": objective.scale,
        "frozen": objective.frozen,
    }
    if objective.penalty_factors is not None:
        arrays["penalty_factors"] = np.asarray(objective.penalty_factors, dtype=float)
    if objective.signs is not None:
        arrays["signs"] = np.asarray(objective.signs, dtype=float)
    arrays |= add_prefix("path", fit.path or {})
    if fit.curvature is not None:
        arrays |= fit.curvature.to_arrays()

    column_totals = None
    if (summary := fit.column_summary) is not None:
        column_totals = ColumnTotalsRecord(summary.weight, summary.entry_count)
        arrays["columns"] = stack_vectors([summary.nonzero.weight, summary.nonzero.mean, summary.nonzero.scatter])

    record = FitRecord(
        loss=FormulaRecord(fit.loss_name, None) if fit.loss is None else _encode_formula(fit.loss),
        loss_name=fit.loss_name,
        link=fit.link,
        row_count=fit.row_count,
        objective=fit.objective,
        mean_loss=fit.mean_loss,
        explained=fit.explained,
        options=fit.options,
        rounds=fit.rounds,
        target_transform=TargetTransformRecord(
            class_count=transform.class_count,
            center=transform.center,
            unit=transform.unit,
            class_weights=transform.class_weights,
            weight_unit=transform.weight_unit,
            function=transform.function,
        ),
        penalty=PenaltyRecord(objective.alpha, objective.l1_ratio, objective.fit_intercept),
        config=_encode_config(fit.config.drop_user_formulas()),
        column_totals=column_totals,
        state=state_record,
        null_loss=fit.null_loss,
        null_intercept=fit.null_intercept,
        estimated_options=fit.estimated_options,
        progressive_metrics=fit.progressive_metrics,
    )
    return to_json_object(record), arrays


def fit_from_dict(json_object: object, arrays: NamedArrays, network_vector: tuple[int, str] | None = None) -> FitResult:
    """Return the fit that `fit_to_dict` or format 1 stored, or raise `ModelFileError`.

    The kernels check no bounds, so every array that they index is checked against the shape of ``coef``. For a
    network, ``network_vector`` gives the length and the dtype of the state's parameters.
    """
    record = parse_record(json_object, FitRecord, "fit")
    class_count = record.target_transform.class_count
    output_count = class_count if class_count > 2 else 1
    coef = check_array("coef", arrays.get("coef"), (output_count, None))
    feature_count = coef.shape[1]
    if not np.isfinite(coef).all():
        raise build_field_error("coef", "holds NaN or infinity")

    loss = _decode_formula(Loss, record.loss)
    function = record.target_transform.function
    if loss is not None or function is not None:
        link = get_model_link(loss.link if loss else "identity", function)
        check_field("fit.link", record.link, record.link == link, repr(link))
    standardize = record.options.get("standardize")
    check_field("fit.options.standardize", standardize, isinstance(standardize, bool), "True or False")
    if record.progressive_metrics is not None:
        rows = record.progressive_metrics.get("rows")
        check_field("fit.progressive_metrics.rows", rows, isinstance(rows, int) and rows >= 1, "a positive integer")
    if record.null_intercept is not None:
        check_array("fit.null_intercept", np.array(record.null_intercept), (output_count,))

    column_summary = None
    if record.column_totals is not None:
        moments = Moments(*check_array("columns", arrays.get("columns"), (3, feature_count)))
        column_summary = ColumnSummary(record.column_totals.weight, moments, record.column_totals.entry_count)
    curvature = CurvatureSummary.from_arrays(arrays)
    if curvature is not None and (column_summary is None or not curvature.is_valid(output_count, feature_count)):
        raise build_field_error("curvature", f"does not match `columns` and the shape {coef.shape} of `coef`")

    state_shape = (output_count, feature_count + 1) if network_vector is None else (1, network_vector[0])
    state_dtype = float if network_vector is None else network_vector[1]
    return FitResult(
        coef=coef,
        intercept=check_array("intercept", arrays.get("intercept"), (output_count,)),
        loss=loss,
        loss_name=record.loss_name,
        link=record.link,
        row_count=record.row_count,
        objective=record.objective,
        mean_loss=record.mean_loss,
        explained=record.explained,
        options=record.options,
        objective_spec=_decode_objective(record, arrays, feature_count),
        config=_decode_config(record.config),
        state=state_from_dict(record.state, arrays, state_shape, state_dtype),
        column_summary=column_summary,
        path=select_prefix("path", arrays) or None,
        rounds=record.rounds,
        null_loss=record.null_loss,
        null_intercept=record.null_intercept,
        estimated_options=record.estimated_options,
        progressive_metrics=record.progressive_metrics,
        curvature=curvature,
    )


def _encode_formula(formula: Formula) -> FormulaRecord:
    """Return the record of a loss, optimizer or schedule."""
    return FormulaRecord(**formula.to_dict())


def _decode_formula[Family: Formula](family: type[Family], record: FormulaRecord) -> Family | None:
    """Return the built-in member of ``family`` that ``record`` describes, or None for a user's own."""
    return family.from_dict({"name": record.name, "settings": record.settings})


def _decode_objective(record: FitRecord, arrays: NamedArrays, feature_count: int) -> Objective:
    """Return the objective's definition, with its arrays checked against ``feature_count``."""
    transform = record.target_transform
    weights = transform.class_weights
    if weights is not None:
        check_array("fit.labels.class_weights", np.array(weights), (transform.class_count,))
    if (factors := arrays.get("penalty_factors")) is not None:
        check_array("penalty_factors", factors, (feature_count,))
        check_field("penalty_factors", factors, (np.isfinite(factors) & (factors >= 0)).all(), "numbers of at least 0")
    if (signs := arrays.get("signs")) is not None:
        check_array("signs", signs, (feature_count,))
        check_field("signs", signs, np.isin(signs, (-1, 0, 1)).all(), "-1, 0 or 1")
    return Objective(
        TargetTransform(
            transform.class_count,
            transform.center,
            transform.unit,
            weights,
            transform.weight_unit,
            function=transform.function,
        ),
        alpha=record.penalty.alpha,
        l1_ratio=record.penalty.l1_ratio,
        fit_intercept=record.penalty.fit_intercept,
        center=check_array("center", arrays.get("center"), (feature_count,)),
        scale=check_array("scale", arrays.get("scale"), (feature_count,)),
        frozen=check_array("frozen", arrays.get("frozen"), (feature_count,), bool),
        penalty_factors=factors,
        signs=signs,
    )


def _encode_config(config: SolverConfig) -> ConfigRecord:
    """Return the record of a ``config`` that holds only built-in formulas."""
    schedule = config.schedule
    assert isinstance(schedule, Schedule | str | None)
    return ConfigRecord(
        optimizer=None if config.optimizer is None else _encode_formula(config.optimizer),
        schedule=_encode_formula(schedule) if isinstance(schedule, Schedule) else schedule,
        batch_size=config.batch_size,
        shuffle=config.shuffle,
        seed=config.seed,
        average_from=config.average_from,
        missing_options=config.missing_options,
        warmup_steps=config.warmup_steps,
        max_gradient_norm=config.max_gradient_norm,
    )


def _decode_config(record: ConfigRecord) -> SolverConfig:
    """Invert `_encode_config`. Format 1 stored a user's own formula as a record without ``settings``."""
    missing_options = list(record.missing_options)
    optimizer = None
    if record.optimizer is not None:
        optimizer = _decode_formula(Optimizer, record.optimizer)
        if optimizer is None:
            missing_options.append(MissingOption("optimizer", record.optimizer.name))
    schedule: ScheduleSetting | None
    if isinstance(record.schedule, FormulaRecord):
        schedule = _decode_formula(Schedule, record.schedule)
        if schedule is None:
            missing_options.append(MissingOption("learning_rate", record.schedule.name))
    else:
        schedule = record.schedule
        check_field("fit.method.schedule", schedule, schedule or missing_options, "a schedule")
    return SolverConfig(
        optimizer=optimizer,
        schedule=schedule,
        batch_size=record.batch_size,
        shuffle=bool(record.shuffle),
        seed=record.seed,
        average_from=record.average_from,
        missing_options=tuple(missing_options),
        warmup_steps=record.warmup_steps,
        max_gradient_norm=record.max_gradient_norm,
    )
