"""How much more a ridge penalty shrinks each coefficient when there are few rows for the columns.

With ``r_j`` a column's curvature over its L2 strength, independent columns on ``n`` rows have about the effective
degrees of freedom ``r_j / (r_j + k)``, where the factor ``k >= 1`` solves ``1 - 1 / k = sum_j r_j / (r_j + k) / n``.
Their sum is therefore below ``n``.
"""

from schuss.formulas.formula import Array


def solve_penalty_factor(ratios: Array, row_count: float, step_count: int) -> float:
    """Return ``k`` for the ``ratios`` ``r_j``, approached from above by ``step_count`` steps of Newton's method."""
    factor = 1 + float(ratios.sum()) / row_count
    for _ in range(step_count):
        fractions = ratios / (ratios + factor)
        derivative = 1 - float(fractions @ fractions) / row_count
        factor -= (factor - 1 - factor * float(fractions.sum()) / row_count) / max(derivative, 1e-9)
    return factor if factor > 1 else 1.0
