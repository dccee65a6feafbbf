"""The ONNX nodes that read a source column, and those of spline and pair terms."""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import MarginTerm, PairTerm
from schuss.features.terms.spline import SplineTerm
from schuss.io.parsing.cells import ParseOptions
from schuss.model.onnx_levels import LevelLookup, build_level_lookup

if TYPE_CHECKING:
    from schuss.model.onnx_export import OnnxGraphBuilder


class SlotTensors(NamedTuple):
    """For each row, the index of one of a term's features, of shape (rows,) or (1,), and its value, (rows, 1)."""

    indices: str | Array
    values: str


class TermEncoder:
    """Adds the nodes that encode terms. A margin that several pairs share is encoded once."""

    def __init__(self, graph: "OnnxGraphBuilder", parse_options: ParseOptions) -> None:
        self._graph = graph
        self._parse_options = parse_options
        self._slots_by_margin: dict[str, list[SlotTensors]] = {}

    def add_effect(self, term: SplineTerm | PairTerm, coef: Array) -> str:
        """Return the term's contribution to the scores, given ``coef`` of shape (outputs, features)."""
        add_node = self._graph.add_node
        slots = self._add_pair_slots(term) if isinstance(term, PairTerm) else self.add_margin_slots(term)
        table = add_node("Identity", coef.T[list(term.feature_indices)])
        return add_node("Sum", *(add_node("Mul", add_node("Gather", table, index), value) for index, value in slots))

    def _add_pair_slots(self, term: PairTerm) -> list[SlotTensors]:
        add_node = self._graph.add_node
        slots = []
        for first, second in itertools.product(self.add_margin_slots(term.first), self.add_margin_slots(term.second)):
            indices = add_node("Add", add_node("Mul", first.indices, term.shape[1]), second.indices)
            slots.append(SlotTensors(indices, add_node("Mul", first.values, second.values)))
        return slots

    def add_margin_slots(self, term: MarginTerm) -> list[SlotTensors]:
        """Return the slots of ``term``, with its features numbered from 0."""
        key = repr(term.to_dict())
        if key not in self._slots_by_margin:
            is_number = isinstance(term, NumericTerm) and term.column.kind == "number"
            self._slots_by_margin[key] = self._add_number_slots(term) if is_number else self._add_string_slots(term)
        return self._slots_by_margin[key]

    def _add_number_slots(self, term: MarginTerm) -> list[SlotTensors]:
        assert isinstance(term, NumericTerm)
        add_node = self._graph.add_node
        column = self._graph.add_numeric_input(term.column.name)
        missing_mask = add_missing_mask(self._graph, column, self._parse_options)
        values = add_node("Where", missing_mask, term.fill_value, column)
        missing_index = np.array([len(term.feature_indices) - 1])
        missing_slot = SlotTensors(missing_index, add_node("Where", missing_mask, 1.0, 0.0))
        if not isinstance(term, SplineTerm):
            return [SlotTensors(np.array([0]), values), missing_slot][: len(term.feature_indices)]
        slots = self._add_knot_slots(term, values)
        if not term.has_missing_feature:
            return slots
        present_slots = [SlotTensors(index, add_node("Where", missing_mask, 0.0, value)) for index, value in slots]
        return [*present_slots, missing_slot]

    def _add_knot_slots(self, term: SplineTerm, values: str) -> list[SlotTensors]:
        """Return the two knots around each of ``values``, with the weights that interpolate between them."""
        add_node = self._graph.add_node
        knots = np.array(term.knots)
        if len(knots) == 1:
            return [SlotTensors(np.array([0]), add_node("Expand", 1.0, add_node("Shape", values)))]
        # ONNX has no binary search. The infinite knot keeps the comparison non-empty.
        is_passed = add_node("Greater", values, np.append(knots[1:-1], np.inf))
        left = add_node("ReduceSum", add_node("Where", is_passed, 1, 0), [1], keepdims=0)
        offsets = add_node("Sub", values, add_node("Gather", knots[:, None], left))
        fractions = add_node("Div", offsets, add_node("Gather", np.diff(knots)[:, None], left))
        if not term.is_linear:
            fractions = add_node("Clip", fractions, 0.0, 1.0)
        return [SlotTensors(left, add_node("Sub", 1.0, fractions)), SlotTensors(add_node("Add", left, 1), fractions)]

    def _add_string_slots(self, term: MarginTerm) -> list[SlotTensors]:
        """Return the slots of a category or a boolean, by looking up coefficients that are the slots themselves."""
        add_node = self._graph.add_node
        feature_count = len(term.feature_indices)
        is_category = isinstance(term, OneHotTerm)
        term_coef = (
            np.array([np.arange(feature_count), np.ones(feature_count)]) if is_category else np.eye(feature_count)
        )
        coef = np.zeros((len(term_coef), max(term.feature_indices) + 1))
        coef[:, list(term.feature_indices)] = term_coef
        lookup = build_level_lookup(term, self._parse_options, coef)
        codes = add_code_lookup(self._graph, self._graph.add_string_input(term.column.name), lookup)
        if not is_category:
            tables = lookup.effects.T[:, :, None]
            return [SlotTensors(np.array([i]), add_node("Gather", table, codes)) for i, table in enumerate(tables)]
        indices, values = np.vstack([[0, 0], lookup.effects[1:]]).T  # an unseen level sets no feature of a pair
        level_indices = add_node("Gather", indices.astype(np.int64), codes)
        return [SlotTensors(level_indices, add_node("Gather", values[:, None], codes))]


def add_missing_mask(graph: "OnnxGraphBuilder", column: str, parse_options: ParseOptions) -> str:
    """Return a mask of the numbers that are NaN or an NA value."""
    missing_mask = graph.add_node("IsNaN", column)
    for na_value in np.unique(parse_options.na_numbers[~np.isnan(parse_options.na_numbers)]):
        is_na_value = graph.add_node("Equal", column, float(graph.dtype.type(na_value)))
        missing_mask = graph.add_node("Or", missing_mask, is_na_value)
    return missing_mask


def add_code_lookup(graph: "OnnxGraphBuilder", column: str, lookup: LevelLookup) -> str:
    """Return each string's code. Only the strings without an exact match are tested against the patterns."""
    codes = graph.add_node(
        "LabelEncoder",
        column,
        domain="ai.onnx.ml",
        keys_strings=list(lookup.codes),
        values_int64s=list(lookup.codes.values()),
        default_int64=0,
    )
    is_unmatched = graph.add_node("Equal", codes, 0)
    row_indices = graph.add_node("Squeeze", graph.add_node("NonZero", is_unmatched), [0])
    unmatched_strings = graph.add_node("Gather", column, row_indices)
    pattern_codes = graph.add_node("Gather", codes, row_indices)
    for bit, pattern in lookup.bit_patterns:
        is_match = graph.add_node("RegexFullMatch", unmatched_strings, pattern=pattern)
        bits = graph.add_node("Where", is_match, bit, 0)
        pattern_codes = graph.add_node("BitwiseOr", pattern_codes, bits)
    return graph.add_node("ScatterElements", codes, row_indices, pattern_codes)
