"""The solver's configuration: the optimizer, batch size and learning-rate schedule that the options select."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from schuss.errors import OptionError, format_option
from schuss.formulas.formula import Formula
from schuss.formulas.losses import Loss, Perceptron
from schuss.formulas.optimizers import GD, SGD, SVRG, AdamW, Optimizer
from schuss.formulas.schedules import Constant, Schedule, Warmup
from schuss.options import Settings

AUTO_BATCH_SIZE = 32
AUTO_TOL = 1e-4
AUTO_SOLVER_MAX_EPOCHS = 1000
FIRST_ORDER_MAX_EPOCHS = 100

type ScheduleSetting = Literal["auto", "backtracking"] | Callable[[Any], Any]
"""A function from the step to the learning rate, or how to find the rate. The data resolves ``"auto"``."""


class MissingOption(NamedTuple):
    """A user's own optimizer or schedule, of which a saved model has only the ``name``."""

    option: str
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class SolverConfig:
    """The options that determine the solver's steps, parsed and checked against each other."""

    optimizer: Optimizer | None
    """None for the automatic solver."""
    schedule: ScheduleSetting | None
    """None only while it is in ``missing_options``."""
    batch_size: int | None
    """None for all rows."""
    shuffle: bool
    seed: int
    average_from: int
    """The first step, counted from 0, whose iterate is averaged, or -1 for no averaging."""
    missing_options: tuple[MissingOption, ...] = ()
    """The options that an update of a loaded model must be given again."""
    warmup_steps: int = 0
    max_gradient_norm: float | None = None

    @classmethod
    def from_settings(cls, settings: Settings, loss: Loss | None) -> Self:
        """Return the configuration, or raise `OptionError` if the options are incompatible."""
        optimizer = parse_optimizer(settings.optimizer)
        schedule = parse_schedule(settings.learning_rate)
        is_perceptron = isinstance(loss, Perceptron)
        if optimizer is None and (schedule != "auto" or is_perceptron):
            optimizer = GD() if schedule == "backtracking" else SGD()
        if optimizer is None:
            for name in ("batch_size", "average"):
                if getattr(settings, name) != getattr(Settings, name):
                    raise OptionError(
                        f"{format_option(name)} needs a named optimizer, such as 'sgd'; 'auto' chooses its own steps."
                    )
        if schedule == "backtracking" and not isinstance(optimizer, GD):
            raise OptionError(
                f"{format_option('learning_rate', 'backtracking')} needs {format_option('optimizer', 'gd')}, "
                f"not {settings.optimizer!r}."
            )

        if settings.batch_size == "all" or isinstance(optimizer, GD):
            batch_size = None
        elif settings.batch_size == "auto":
            batch_size = 1 if optimizer is None or is_perceptron else AUTO_BATCH_SIZE
        else:
            batch_size = int(settings.batch_size)
        average_from = int(settings.average) - 1
        config = cls(optimizer, schedule, batch_size, bool(settings.shuffle), int(settings.seed), average_from)
        config = config.with_step_options(settings)
        return config if settings.model == "mlp" else config.with_weight_decay(settings)

    def with_weight_decay(self, settings: Settings) -> Self:
        """Return the configuration whose AdamW has the ``weight_decay`` of ``settings``. A network applies its own."""
        if isinstance(settings.weight_decay, str):
            return self
        if isinstance(self.optimizer, AdamW):
            optimizer = dataclasses.replace(self.optimizer, weight_decay=float(settings.weight_decay))
            return dataclasses.replace(self, optimizer=optimizer)
        if settings.weight_decay:
            raise OptionError(
                f"{format_option('weight_decay', settings.weight_decay)} needs {format_option('optimizer', 'adamw')} "
                f"or {format_option('model', 'mlp')}. For an L2 penalty on a model, use {format_option('alpha')}."
            )
        return self

    def with_step_options(self, settings: Settings) -> Self:
        """Return the configuration with the ``warmup_steps`` and ``max_gradient_norm`` that ``settings`` gives."""
        config = self
        if "warmup_steps" in settings.explicit_options:
            config = dataclasses.replace(config, warmup_steps=int(settings.warmup_steps))
        if "max_gradient_norm" in settings.explicit_options:
            max_norm = settings.max_gradient_norm
            config = dataclasses.replace(config, max_gradient_norm=None if max_norm is None else float(max_norm))
        for name in ("warmup_steps", "max_gradient_norm"):
            if getattr(config, name) and (config.optimizer is None or config.schedule == "backtracking"):
                raise OptionError(
                    f"{format_option(name)} needs a named optimizer, such as 'sgd'; "
                    "'auto' and 'backtracking' choose their own steps."
                )
        if config.max_gradient_norm and isinstance(config.optimizer, SVRG):
            raise OptionError(
                f"{format_option('max_gradient_norm')} cannot be used with {format_option('optimizer', 'svrg')}, "
                "whose gradient estimate must stay unbiased. Use another optimizer, such as 'sgd'."
            )
        return config

    @property
    def shuffle_seed(self) -> int | None:
        """The seed of the row order, or None if the rows stay in order."""
        return self.seed if self.shuffle else None

    def get_max_epochs(self, settings: Settings) -> int:
        return int(settings.epochs or (AUTO_SOLVER_MAX_EPOCHS if self.optimizer is None else FIRST_ORDER_MAX_EPOCHS))

    def get_tol(self, settings: Settings) -> float | None:
        if settings.tol == "auto":
            return AUTO_TOL if self.optimizer is None else None
        return None if settings.tol is None else float(settings.tol)

    def with_run_length(self, row_count: int, epoch_count: int) -> Self:
        """Return the configuration in which a schedule without ``steps`` takes them from a run of this size."""
        if not isinstance(self.schedule, Schedule):
            return self
        step_count = epoch_count * math.ceil(row_count / (self.batch_size or row_count))
        return dataclasses.replace(self, schedule=self.schedule.with_run_length(step_count))

    def apply_warmup(self, schedule: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return the function from the step to the learning rate: the resolved ``schedule``, with any warm-up."""
        return Warmup(schedule, self.warmup_steps) if self.warmup_steps else schedule

    def drop_user_formulas(self) -> Self:
        """Return the configuration as it is saved, with a user's own optimizer or schedule in ``missing_options``."""
        config = self
        if self.optimizer is not None and not is_serializable(self.optimizer):
            missing = MissingOption("optimizer", self.optimizer.name)
            config = dataclasses.replace(config, optimizer=None, missing_options=(*config.missing_options, missing))
        if callable(self.schedule) and not is_serializable(self.schedule):
            missing = MissingOption("learning_rate", _get_schedule_name(self.schedule))
            config = dataclasses.replace(config, schedule=None, missing_options=(*config.missing_options, missing))
        return config


def is_serializable(formula: object) -> bool:
    """Return whether ``formula`` is a loss, optimizer or schedule that can be rebuilt from its saved form."""
    return isinstance(formula, Formula) and formula.to_dict()["settings"] is not None


def parse_optimizer(option: object) -> Optimizer | None:
    """Return the optimizer for an instance, a class or a name, or None for ``"auto"``."""
    if isinstance(option, Optimizer):
        return option
    if isinstance(option, type) and issubclass(option, Optimizer):
        return option()
    if isinstance(option, str) and option == "auto":
        return None
    return Optimizer.get_registered_class(option, "optimizer")()


def parse_schedule(option: ScheduleSetting | float) -> ScheduleSetting:
    """Return the ``learning_rate`` option, with a number converted to a constant schedule."""
    return option if isinstance(option, str) or callable(option) else Constant(float(option))


def _get_schedule_name(schedule: object) -> str:
    """Return the name of a `Schedule`, a function, or another callable's class."""
    if isinstance(schedule, Formula):
        return schedule.name
    return getattr(schedule, "__name__", type(schedule).__name__)
