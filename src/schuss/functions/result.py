"""The result of `schuss.minimize`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from schuss.plots.figures import AxesLike


@dataclass(frozen=True, eq=False)
class Result:
    """What `schuss.minimize` returns.

    Attributes
    ----------
    params
        The parameters, in the structure of the initial ones.
    history : dict
        Columns by name, with one entry per epoch. ``"loss"`` is NaN if no loss function was given.
    stop_reason : str
        Why the run ended.
    loss : float
        The loss of ``params`` on all the training rows.
    validation_loss : float or None
        The loss of ``params`` on the ``validation`` rows, if there are any.
    """

    params: Any
    history: dict[str, Array] = field(repr=False)
    stop_reason: str
    loss: float
    validation_loss: float | None = None

    def plot(self, *, ax: "AxesLike" = None) -> "Figure":
        """Return a Matplotlib figure of the training and validation losses and, if measured, the gradient's norm."""
        from schuss.plots.runs import plot_history

        history = {name: column for name, column in self.history.items() if not np.isnan(column).all()}
        if not history.keys() & {"loss", "gradient_norm"}:
            raise OptionError(
                f"The run measured nothing to plot. Give it {format_option('loss')}, "
                f"or {format_option('monitor', 'full')} for the gradient's norm."
            )
        return plot_history(history, ax)
