"""Summaries of fitted terms over the rows: their importance, the weights of their features, and standard errors."""

from typing import NamedTuple

import numpy as np

from schuss.additive.posterior import Posterior
from schuss.additive.result import to_solver_fit
from schuss.backends.cpu.coded.operator import CodedOperator
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.queries import TargetTransform
from schuss.backends.summaries import Moments
from schuss.data.blocks import Array, Block
from schuss.data.term_basis import TermBasis, expand_parameters
from schuss.training.result import FitResult


class TermSums(NamedTuple):
    """The moments of each term's contribution, with shape (terms, outputs), and each feature's weighted sum."""

    contributions: Moments
    feature_sums: Array

    @property
    def importance(self) -> Array:
        importance: Array = np.sqrt(self.contributions.scatter.mean(axis=1) / self.contributions.weight)
        return importance


def summarize_terms(operator: CodedOperator, target_transform: TargetTransform, coef: Array) -> TermSums | None:
    """Return a block's `TermSums` for the parameters ``coef``."""
    basis = operator.basis
    _, weight, _, rows = operator.transform_targets(target_transform)
    if not len(rows):
        return None
    weights = np.ones(len(rows)) if weight is None else weight[rows]
    total_weight = float(weights.sum())
    cells = np.array([basis.to_cells(output_coef) for output_coef in coef])
    means, scatters = np.empty((2, len(basis.tables), len(coef)))
    for index in range(len(basis.tables)):
        contributions = operator.compute_contributions(rows, cells, index)
        means[index] = contributions @ weights / total_weight
        contributions -= means[index, :, None]
        scatters[index] = np.square(contributions, out=contributions) @ weights
    feature_sums = operator.sum_cells(rows, weights[:, None])[0, basis.cell_by_feature]
    return TermSums(Moments(total_weight, means, scatters), feature_sums)


def score_codes(block: Block, fit: FitResult) -> Array:
    """Return the scores of a block of training rows, with its offsets."""
    assert fit.additive is not None
    solver_fit = to_solver_fit(fit)
    operator = CodedOperator(CpuOperator(block), fit.additive.basis)
    scores = operator.compute_scores(operator.get_all_rows(), np.column_stack([solver_fit.coef, fit.intercept]))
    return scores if block.offset is None else scores + block.offset[:, None]


def compute_feature_variances(basis: TermBasis, posterior: Posterior, feature_means: Array) -> Array:
    """Return the variance of each feature's coefficient less its term's mean, with shape (outputs, features)."""
    variances = np.empty((len(posterior.roots), basis.feature_count))
    for output, (core_indices, root) in enumerate(zip(posterior.core_indices, posterior.roots, strict=True)):
        outer_variances = posterior.variances[output].copy()
        outer_variances[core_indices[:-1]] = 0.0
        variances[output] = basis.to_features(outer_variances[None], squared=True)[0]
        core_tables = basis.table_by_parameter[core_indices[:-1]]
        for index in np.unique(core_tables).tolist():
            table = basis.tables[index]
            slots = np.flatnonzero(core_tables == index)
            offsets = np.searchsorted(table.parameter_indices, core_indices[slots])
            columns = _select_basis_columns(basis, index, offsets)
            columns -= feature_means[table.feature_indices] @ columns
            variances[output, table.feature_indices] += ((columns @ (root[slots] @ root[slots].T)) * columns).sum(
                axis=1
            )
    return variances


def _select_basis_columns(basis: TermBasis, index: int, offsets: Array) -> Array:
    """Return the features of the table ``index`` as functions of its parameters ``offsets``: (features, offsets)."""
    table = basis.tables[index]
    if len(table.matrices) == 1 and table.matrices[0] is not None:
        return table.matrices[0][:, offsets]
    shape = tuple(basis.margins[margin].size for margin in table.margins)
    units = np.equal.outer(offsets, np.arange(len(table.parameter_indices))).astype(float)
    return np.array([expand_parameters(unit, table.matrices, shape).ravel() for unit in units]).T
