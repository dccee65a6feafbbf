"""The estimators' parameters: their defaults, their constraints, and their translation to `schuss.train`'s options."""

import dataclasses
import numbers
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from joblib import effective_n_jobs
from sklearn.utils import check_random_state

from schuss.errors import OptionError
from schuss.estimators.stopping import AdaptiveSchedule, PlateauCallback
from schuss.formulas.losses import Loss
from schuss.formulas.optimizers import Optimizer
from schuss.formulas.schedules import Constant, Schedule
from schuss.formulas.sklearn_conventions import ClippedSGD, PassiveAggressive1, PassiveAggressive2, ShiftedPowerDecay
from schuss.options import (
    FLAG,
    NON_NEGATIVE,
    NON_NEGATIVE_INTEGER,
    OPEN_UNIT_INTERVAL,
    POSITIVE,
    POSITIVE_INTEGER,
    UNIT_INTERVAL,
    Constraint,
    check_option,
    check_value,
)

type Options = dict[str, Any]
"""Keyword arguments of `schuss.train`."""

PASSIVE_AGGRESSIVE = {"pa1": PassiveAggressive1(), "pa2": PassiveAggressive2()}

DEFAULT_ETA0 = 0.01

MIN_TOL = 1e-7
"""The automatic solver's tolerance under a ``tol`` of 0 or None, since no certified gap is exactly 0."""

JOB_COUNT = Constraint("a non-zero integer", lambda value: isinstance(value, numbers.Integral) and value != 0)
FLAG_OR_COUNT = Constraint(
    "a boolean or a non-negative integer", lambda value: NON_NEGATIVE_INTEGER.accepts(value) or FLAG.accepts(value)
)
RANDOM_STATE = Constraint(
    "a non-negative integer, a RandomState, a Generator",
    lambda value: NON_NEGATIVE_INTEGER.accepts(value) or isinstance(value, np.random.RandomState | np.random.Generator),
)


class ParameterError(OptionError, TypeError):
    """A parameter is out of range. Like scikit-learn's error, it is both a ValueError and a TypeError."""


def declare_parameter(default: object, constraint: Constraint | None, *choices: object, kw_only: bool = True) -> Any:
    """Return a dataclass field that accepts its ``default``, any of ``choices``, and what ``constraint`` accepts."""
    if isinstance(default, str | None):
        choices = (default, *choices)
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"constraint": constraint, "choices": choices})


@dataclass(eq=False, repr=False, kw_only=True)
class SGDParameters:
    """The parameters of both estimators. Those without a constraint here are checked as options of `schuss.train`."""

    default_learning_rate: ClassVar[str]
    """scikit-learn's default ``learning_rate``."""
    default_power_t: ClassVar[float]
    passive_aggressive_loss: ClassVar[str]

    loss: str | Loss
    penalty: str | None = declare_parameter("l2", None, "l1", "elasticnet", None)
    alpha: float = declare_parameter(1e-4, NON_NEGATIVE)
    l1_ratio: float | None = declare_parameter(0.15, UNIT_INTERVAL, None)
    fit_intercept: bool = declare_parameter(True, FLAG)
    max_iter: int = declare_parameter(1000, POSITIVE_INTEGER)
    tol: float | None = declare_parameter(1e-4, NON_NEGATIVE, None)
    shuffle: bool = declare_parameter(True, FLAG)
    verbose: int = declare_parameter(0, FLAG_OR_COUNT)
    epsilon: float = declare_parameter(0.1, NON_NEGATIVE)
    n_jobs: int | None = declare_parameter(None, JOB_COUNT)
    random_state: int | np.random.RandomState | np.random.Generator | None = declare_parameter(None, RANDOM_STATE)
    learning_rate: str = declare_parameter(
        "auto", None, "constant", "optimal", "invscaling", "adaptive", *PASSIVE_AGGRESSIVE
    )
    eta0: float | None = declare_parameter(None, POSITIVE)
    power_t: float | None = declare_parameter(None, NON_NEGATIVE)
    early_stopping: bool = declare_parameter(False, FLAG)
    validation_fraction: float = declare_parameter(0.1, OPEN_UNIT_INTERVAL)
    n_iter_no_change: int = declare_parameter(5, POSITIVE_INTEGER)
    warm_start: bool = declare_parameter(False, FLAG)
    average: bool | int = declare_parameter(False, FLAG_OR_COUNT)
    optimizer: str | Optimizer = "auto"
    batch_size: int | str = "auto"
    device: str = "cpu"

    def _get_parameter_values(self) -> tuple[object, ...]:
        """Return every parameter's value, at a hundredth of the cost of ``get_params``."""
        return tuple(map(vars(self).get, self.__dataclass_fields__))

    def _check_parameters(self) -> None:
        """Raise `OptionError` if a parameter is out of range, or conflicts with another."""
        try:
            for field, value in zip(self.__dataclass_fields__.values(), self._get_parameter_values(), strict=True):
                if value is not field.default and field.metadata:
                    check_value(field.name, value, field.metadata["constraint"], field.metadata["choices"])
        except OptionError as error:
            raise ParameterError(*error.args) from None
        check_option("batch_size", self.batch_size)
        check_option("device", self.device)
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise OptionError("l1_ratio must be set when penalty is 'elasticnet'.")
        if self._resolve_learning_rate() == "optimal" and self.alpha == 0:
            raise OptionError("alpha must be > 0 since learning_rate is 'optimal', which is computed from it.")
        if self.learning_rate in PASSIVE_AGGRESSIVE:
            if self.loss != self.passive_aggressive_loss:
                raise OptionError(
                    f"Learning rate {self.learning_rate!r} only works with loss {self.passive_aggressive_loss!r}."
                )
            if self.optimizer not in ("auto", "sgd") or self.batch_size not in ("auto", 1) or self.device != "cpu":
                raise OptionError(
                    f"learning_rate={self.learning_rate!r} needs optimizer='sgd', batch_size=1 and device='cpu', "
                    f"not {self.optimizer!r}, {self.batch_size!r} and {self.device!r}."
                )

    def _resolve_learning_rate(self) -> str:
        """Return the effective ``learning_rate``, such that ``eta0``, ``power_t`` and ``average`` are never ignored."""
        if self.learning_rate != "auto":
            return self.learning_rate
        if self.optimizer not in ("auto", "sgd"):
            if self.power_t is not None:
                return "invscaling"
            return "auto" if self.eta0 is None else "constant"
        needs_schedule = self.eta0 is not None or self.power_t is not None or self.average or self.loss == "perceptron"
        return self.default_learning_rate if needs_schedule else "auto"

    def _uses_automatic_solver(self) -> bool:
        return self._resolve_learning_rate() == self.optimizer == self.batch_size == "auto"

    def _draw_seed(self) -> int:
        """Return ``random_state`` if it is an integer, and otherwise a seed drawn from it."""
        random_state = self.random_state
        if isinstance(random_state, np.random.Generator):
            return int(random_state.integers(2**31))
        if isinstance(random_state, int | np.integer):
            return int(random_state)
        return int(check_random_state(random_state).randint(2**31 - 1))

    def _build_loss_options(self) -> Options:
        """Return the ``loss`` option, and those of the estimator's parameters that this loss takes."""
        fields = () if isinstance(self.loss, Loss) else dataclasses.fields(Loss.registry[self.loss])
        loss_parameters = {field.name: getattr(self, field.name) for field in fields if hasattr(self, field.name)}
        return {"loss": self.loss} | loss_parameters

    def _build_options(self) -> Options:
        """Return the options that define the objective and the optimizer."""
        options = self._build_loss_options() | {
            "alpha": 0.0 if self.penalty is None else self.alpha,
            "l1_ratio": {"l1": 1.0, "elasticnet": self.l1_ratio}.get(str(self.penalty), 0.0),
            "fit_intercept": self.fit_intercept,
            "standardize": False,
            "shuffle": self.shuffle,
            "device": self.device,
            "threads": None if self.n_jobs is None else effective_n_jobs(self.n_jobs),
            "progress": False,
        }
        if self._uses_automatic_solver():
            return options
        optimizer = self.optimizer
        batch_size = self.batch_size
        if optimizer in ("auto", "sgd"):
            optimizer = "sgd"
            batch_size = 1 if batch_size == "auto" else batch_size
            if batch_size == 1 and self.device == "cpu":
                optimizer = PASSIVE_AGGRESSIVE.get(self.learning_rate, ClippedSGD())
        return options | {"optimizer": optimizer, "batch_size": batch_size, "average": int(self.average)}

    def _build_schedule(self, step_offset: float, plateau: PlateauCallback | None = None) -> Schedule | None:
        """Return the schedule, advanced by ``step_offset`` updates, or None if schuss is to choose it.

        Without a ``plateau`` to drive it, the ``"adaptive"`` rate is constant.
        """
        eta0 = float(self.eta0 or DEFAULT_ETA0)
        match self._resolve_learning_rate():
            case "auto":
                return None
            case "optimal":
                # 1 / (alpha * (t0 + t)), with t0 set by Bottou's heuristic for the first rate.
                return ShiftedPowerDecay(self.alpha**-0.25, gamma=self.alpha**0.75, start=step_offset)
            case "invscaling":
                power = self.default_power_t if self.power_t is None else self.power_t
                return ShiftedPowerDecay(eta0, power=power, start=step_offset)
            case "adaptive" if plateau is not None:
                plateau.rate = eta0
                return AdaptiveSchedule(eta0, plateau)
            case _:
                return Constant(eta0)

    def _build_callback(self, *, can_stop: bool) -> PlateauCallback:
        """Return the callback that prints under ``verbose`` and, if it ``can_stop``, applies ``tol``."""
        return PlateauCallback(self.tol if can_stop else None, self.n_iter_no_change, bool(self.verbose))

    def _build_stopping_options(self) -> Options:
        """Return the options that end a ``fit``, and its schedule, which may depend on the same callback."""
        is_automatic = self._uses_automatic_solver()
        stops_on_plateau = self.tol is not None and (self.early_stopping or not is_automatic)
        plateau = self._build_callback(can_stop=stops_on_plateau)
        return {
            "epochs": self.max_iter,
            "learning_rate": self._build_schedule(0, plateau) or "auto",
            "tol": (self.tol or MIN_TOL) if is_automatic else None,
            "callback": plateau if stops_on_plateau or self.verbose else None,
            # The callback ends the run. This option only makes the loop restore the best epoch.
            "patience": self.max_iter if stops_on_plateau and self.early_stopping else None,
        }
