"""What a fit records of an additive model's terms, and its saved form."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from schuss.additive.basis import build_term_basis, list_margin_terms
from schuss.data.blocks import Array
from schuss.data.term_basis import TermBasis
from schuss.features.encoder import Encoder
from schuss.features.table_encoder import TableEncoder
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import PairTerm
from schuss.features.terms.spline import SplineTerm
from schuss.schema import check_array, check_field, parse_record

if TYPE_CHECKING:
    from schuss.training.result import FitResult


class AdditiveRecord(TypedDict):
    """The JSON part of a saved `AdditiveFit`. Its arrays have the prefix ``additive``."""

    dispersion: float
    has_selected_pairs: bool


@dataclass(frozen=True, eq=False, repr=False)
class AdditiveFit:
    """The terms of a fit, whose ``coef`` has a value for each feature, and whose solver's state is in ``basis``."""

    basis: TermBasis
    edf: Array
    """Each term's effective degrees of freedom in the first fit, over all outputs."""
    importance: Array
    """Each term's standard deviation over the training rows, on the scale of the score; over classes, the RMS."""
    weight: Array
    """Each feature's weighted mean over the training rows."""
    standard_error: Array | None
    """The posterior deviation of each coefficient less its term's mean, in user units. None after an update."""
    dispersion: float
    """The summed loss over the negative log likelihood. Over a penalty factor, it is a prior variance."""
    has_selected_pairs: bool
    """Whether the data chose any pair, so that intervals are conditional on that choice."""


def to_solver_fit(fit: "FitResult") -> "FitResult":
    """Return an additive ``fit`` as the linear fit in its basis."""
    coef, _ = fit.objective_spec.transform.to_user_units(fit.state.params)
    return dataclasses.replace(fit, coef=coef, additive=None)


def additive_to_dict(fit: "FitResult") -> tuple[AdditiveRecord, dict[str, Array]]:
    """Return what ``fit`` holds beyond `to_solver_fit`."""
    additive = fit.additive
    assert additive is not None
    arrays = {"coef": fit.coef, "edf": additive.edf, "importance": additive.importance, "weight": additive.weight}
    if additive.standard_error is not None:
        arrays["standard_error"] = additive.standard_error
    for index, table in enumerate(additive.basis.tables):
        arrays |= {f"basis.{index}.{axis}": matrix for axis, matrix in enumerate(table.matrices) if matrix is not None}
    record = AdditiveRecord(dispersion=additive.dispersion, has_selected_pairs=additive.has_selected_pairs)
    return record, {f"additive.{name}": array for name, array in arrays.items()}


def additive_from_dict(solver_fit: "FitResult", encoder: Encoder, value: Any, arrays: dict[str, Array]) -> "FitResult":
    """Invert `additive_to_dict`, or raise `ModelFileError`. The kernels check no bounds, so every shape is checked."""
    record = parse_record(value, AdditiveRecord, "additive")

    def read_array(name: str, *shape: int | None) -> Array:
        return check_array(f"additive.{name}", arrays.get(f"additive.{name}"), shape)

    assert isinstance(encoder, TableEncoder)
    terms = encoder.terms
    _check_terms(terms)
    matrices = [
        tuple(
            read_array(f"basis.{index}.{axis}", len(margin.feature_indices), None)
            if f"additive.basis.{index}.{axis}" in arrays or isinstance(term, SplineTerm)
            else None
            for axis, margin in enumerate(list_margin_terms(term))
        )
        for index, term in enumerate(terms)
    ]
    basis = build_term_basis(terms, matrices)
    output_count = len(check_array("coef", solver_fit.coef, (None, basis.parameter_count)))
    coef = read_array("coef", output_count, basis.feature_count)
    factors = solver_fit.objective_spec.penalty_factors
    check_field("additive.coef", coef, np.isfinite(coef).all(), "finite numbers")
    check_field("penalty_factors", factors, factors is not None, "an array")
    additive = AdditiveFit(
        basis=basis,
        edf=read_array("edf", len(terms)),
        importance=read_array("importance", len(terms)),
        weight=read_array("weight", basis.feature_count),
        standard_error=read_array("standard_error", *coef.shape) if "additive.standard_error" in arrays else None,
        dispersion=record["dispersion"],
        has_selected_pairs=record["has_selected_pairs"],
    )
    return dataclasses.replace(solver_fit, coef=coef, additive=additive)


def _check_terms(terms: Sequence[AnyTerm]) -> None:
    """Raise `ModelFileError` unless each term is coded or hashed, and each margin of a pair coarsens one of them."""
    term_by_key = {(type(term), term.label): term for term in terms}
    for index, term in enumerate(terms):
        is_valid = term.is_sparse or isinstance(term, SplineTerm | OneHotTerm)
        if isinstance(term, PairTerm):
            is_valid = all(
                isinstance(main := term_by_key.get((type(margin), margin.label)), SplineTerm | OneHotTerm)
                and set(getattr(margin, "knots", ())) <= set(getattr(main, "knots", ()))
                for margin in (term.first, term.second)
            )
        check_field(f"encoder.terms[{index}]", term.label, is_valid, "a term of an additive model")
