"""Gradient clipping by the global norm (Pascanu, Mikolov and Bengio, 2013)."""

from schuss.formulas.elementary import sqrt


def compute_clip_factor(squared_norm: float, max_norm: float) -> float:
    """Return ``min(1, max_norm / norm)``, the factor that shortens a gradient of this ``squared_norm`` to ``max_norm``.

    It is exactly 1 for a gradient within the limit, so clipping that never binds changes no bit of a run.
    """
    norm = sqrt(squared_norm)
    return max_norm / norm if norm > max_norm else 1.0
