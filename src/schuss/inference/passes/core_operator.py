"""Present an additive model's rows as those of a linear model in its core, with the outer parameters as offsets."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from schuss.backends.block_operator import BlockOperator, TransformedTargets
from schuss.backends.cpu.coded.operator import CodedOperator
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.executor import Executor
from schuss.backends.queries import DiagonalMetric, HessianSample, TargetTransform
from schuss.data.blocks import Array
from schuss.data.term_basis import TermBasis


@dataclass(frozen=True, eq=False, repr=False)
class CoreSelection:
    """The ``columns`` of ``basis`` in the core. ``outer_params`` has a row for each output, and is 0 in the core."""

    basis: TermBasis
    columns: Array
    outer_params: Array


class CoreOperator(CpuOperator):
    """The methods that the queries of inference call. Its offsets have a column for each output."""

    def __init__(self, stored: BlockOperator, selection: CoreSelection) -> None:
        super().__init__(stored.block, stored.first_row)
        self.coded = CodedOperator(stored, selection.basis)
        self.selection = selection
        self.is_sparse = False
        self.feature_count = len(selection.columns)

    def _apply_transform(self, transform: TargetTransform) -> TransformedTargets:
        targets = self.coded.transform_targets(transform)
        offset = self.coded.compute_scores(self.coded.get_all_rows(), self.selection.outer_params)
        return targets._replace(offset=offset if targets.offset is None else offset + targets.offset[:, None])

    def expand_rows(self, rows: Array) -> Array:
        """Return the core features of ``rows``, as a dense matrix."""
        return self.coded.expand_columns(rows, self.selection.columns)

    def compute_scores(self, rows: Array, params: Array) -> Array:
        if len(params) > len(self.selection.outer_params):  # a factor of the covariance
            return np.asarray(self.expand_rows(rows) @ params[:, :-1].T + params[:, -1])
        all_params = np.zeros((len(params), self.coded.feature_count + 1))
        all_params[:, np.append(self.selection.columns, -1)] = params
        return self.coded.compute_scores(rows, all_params)

    def accumulate_rows(self, rows: Array, factors: Array) -> Array:
        return self.coded.accumulate_rows(rows, factors)[:, np.append(self.selection.columns, -1)]

    def compute_gram(self, rows: Array, weights: Array, columns: Array, sample: HessianSample) -> Array:
        return self.coded.compute_gram(rows, weights, self.selection.columns[columns], self._widen_sample(sample))

    def compute_cross_products(self, rows: Array, roots: Array, columns: Array, sample: HessianSample) -> Array:
        columns = self.selection.columns[columns]
        return self.coded.compute_cross_products(rows, roots, columns, self._widen_sample(sample))

    def _widen_sample(self, sample: HessianSample) -> HessianSample:
        """Return ``sample``, whose metric has no center, for all the parameters."""
        return HessianSample(sample.point, build_unit_metric(self.coded.feature_count), 0, None)


def build_unit_metric(feature_count: int) -> DiagonalMetric:
    return DiagonalMetric(np.zeros(feature_count), np.ones(feature_count), np.zeros(feature_count, bool))


@dataclass(frozen=True, eq=False, repr=False)
class CoreExecutor:
    """Runs each query on a `CoreOperator`, wherever the blocks of ``stored`` are."""

    stored: Executor
    selection: CoreSelection

    def map_reduce[*Args, Result](self, query: Callable[[Any, *Args], Result], /, *args: *Args) -> Result:
        run_query: Any = functools.partial(_run_query, self.selection, query)
        result: Result = self.stored.map_reduce(run_query, *args)
        return result


def _run_query(selection: CoreSelection, query: Callable[..., Any], operator: BlockOperator, *args: Any) -> Any:
    return query(CoreOperator(operator, selection), *args)
