"""Export a model as an ONNX graph, from the original columns to the prediction, computed in float64."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import schuss
from schuss.data.blocks import Array
from schuss.errors import OptionError, ResourceError, format_option
from schuss.features.encoder import Encoder
from schuss.features.table_encoder import TableEncoder
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import PairTerm
from schuss.features.terms.spline import SplineTerm
from schuss.io.parsing.cells import ParseOptions
from schuss.model import outputs
from schuss.model.onnx_levels import build_level_lookup
from schuss.model.onnx_network import add_network_scores, add_table_numbers
from schuss.model.onnx_terms import TermEncoder, add_code_lookup, add_missing_mask
from schuss.network.result import Network
from schuss.training.result import FitResult

try:
    import onnx
    from onnx import helper, numpy_helper
except ImportError as error:
    raise ResourceError("Exporting needs the onnx extra. In a clone, run: pip install '.[onnx]'") from error

OPSETS = {"": 17, "ai.onnx.ml": 3}
STRING_OPSETS = OPSETS | {"": 20}  # for RegexFullMatch
UNSUPPORTED_KINDS = {
    "text": "free text",
    "hashed": "hashed levels",
    "date": "dates",
    "datetime": "dates",
    "time": "times",
}

MIN_HUBER_WEIGHT = 1e-300
"""A positive floor, which makes the probabilities uniform where every class's clipped score is -1."""


class OnnxGraphBuilder:
    """Collects the nodes, inputs and outputs of a graph. A tensor is referred to by its name.

    ``dtype`` is the type of the numeric inputs and outputs.
    """

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []

    def add_node(self, operator: str, *operands: ArrayLike, **attributes: Any) -> str:
        """Add a node and return its output. An operand that is not a string becomes a constant."""
        input_names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        output_name = f"schuss/{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def add_string_input(self, name: str) -> str:
        """Declare a vector of strings, and return it."""
        self._inputs[name] = _make_value_info(name, str)
        return name

    def add_numeric_input(self, name: str, column_count: int | None = None) -> str:
        """Declare a vector, or a matrix of ``column_count`` columns, and return it as a float64 matrix."""
        value_info = _make_value_info(name, self.dtype, column_count)
        if self._inputs.setdefault(name, value_info) != value_info:
            raise OptionError(f"ONNX cannot take the column {name!r} both as text and as a number.")
        values = self.add_node("Cast", name, to=onnx.TensorProto.DOUBLE)
        return self.add_node("Unsqueeze", values, [1]) if column_count is None else values

    def add_output(self, name: str, tensor: str, dtype: DTypeLike, column_count: int | None = None) -> None:
        """Declare ``tensor`` as an output. Underscores are appended to a ``name`` that an input has."""
        while name in self._inputs:
            name += "_"
        value_info = _make_value_info(name, dtype, column_count)
        self._outputs.append(value_info)
        self._nodes.append(helper.make_node("Cast", [tensor], [name], to=value_info.type.tensor_type.elem_type))

    def build_model(self, opset_versions: dict[str, int]) -> onnx.ModelProto:
        """Return the finished graph as a model."""
        opsets = [helper.make_opsetid(domain, version) for domain, version in opset_versions.items()]
        return helper.make_model(
            helper.make_graph(self._nodes, "schuss", list(self._inputs.values()), self._outputs),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets),
            producer_name="schuss",
            producer_version=schuss.__version__,
        )

    def _add_constant(self, value: ArrayLike) -> str:
        return self.add_node("Constant", value=numpy_helper.from_array(np.asarray(value)))


def _make_value_info(name: str, dtype: DTypeLike, column_count: int | None = None) -> onnx.ValueInfoProto:
    shape: list[str | int] = ["rows"] if column_count is None else ["rows", column_count]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def build_onnx_model(encoder: Encoder, fit: FitResult, float32: bool) -> onnx.ModelProto:
    """Return the ONNX model of a fit. ``float32`` applies to the numeric inputs and outputs only."""
    graph = OnnxGraphBuilder(np.float32 if float32 else np.float64)
    if fit.network is not None:
        effects, unseen_indicators = _add_network_effects(graph, encoder, fit.network)
    elif isinstance(encoder, TableEncoder):
        effects, unseen_indicators = _add_table_effects(graph, encoder, fit.coef)
    else:
        effects = [graph.add_node("MatMul", graph.add_numeric_input("X", encoder.feature_count), fit.coef.T)]
        unseen_indicators = []
    for option, source in (("offset", encoder.outcome.offset), ("exposure", encoder.outcome.exposure)):
        if source:
            column = graph.add_numeric_input(source if isinstance(source, str) else option)
            effects.append(graph.add_node("Log", column) if option == "exposure" else column)
    scores = graph.add_node("Sum", *effects, fit.intercept)
    if encoder.classes is None:
        scores = graph.add_node("Squeeze", scores, [1])
        graph.add_output("prediction", _add_inverse_link(graph, scores, fit.link), graph.dtype)
    else:
        _add_classifier_outputs(graph, scores, np.array(encoder.outcome.to_dict()["classes"]), fit)
    if unseen_indicators:
        graph.add_output("unseen", graph.add_node("Sum", *unseen_indicators), np.int64)
    return graph.build_model(STRING_OPSETS if unseen_indicators else OPSETS)


def _add_inverse_link(graph: OnnxGraphBuilder, scores: str, link: str) -> str:
    """Return a regression's predictions, as `schuss.formulas.links.apply_inverse_link` does."""
    if link == "identity":
        return scores
    if link == "proportion":  # ONNX's sigmoid is inaccurate for tiny proportions
        odds_against = graph.add_node("Exp", graph.add_node("Neg", scores))
        return graph.add_node("Div", 1.0, graph.add_node("Add", odds_against, 1.0))
    exponentials = graph.add_node("Exp", scores)
    return graph.add_node("Sub", exponentials, 1.0) if link == "log1p_target" else exponentials


def _add_classifier_outputs(graph: OnnxGraphBuilder, scores: str, labels: Array, fit: FitResult) -> None:
    """Add the predicted label and, if the loss defines them, the probabilities."""
    if len(labels) == 2:
        # One score for each class: their softmax, unlike ONNX's sigmoid, is accurate for tiny probabilities.
        scores = graph.add_node("Mul", scores, [-0.5, 0.5] if fit.link == "logit" else [-1.0, 1.0])
    class_indices = graph.add_node("ArgMax", scores, axis=1, keepdims=0)
    graph.add_output("prediction", graph.add_node("Gather", labels, class_indices), labels.dtype.type)
    if not outputs.has_probabilities(fit):
        return
    if fit.link == "logit":
        probabilities = graph.add_node("Softmax", scores, axis=1)
    else:
        weights = graph.add_node("Clip", graph.add_node("Add", scores, 1.0), MIN_HUBER_WEIGHT, 2.0)
        probabilities = graph.add_node("Div", weights, graph.add_node("ReduceSum", weights, [1]))
    graph.add_output("probabilities", probabilities, graph.dtype, len(labels))


def _add_network_effects(graph: OnnxGraphBuilder, encoder: Encoder, network: Network) -> tuple[list[str], list[str]]:
    """Return a network's scores as the only effect, and the indicators of `_add_table_effects`."""
    inputs = network.inputs
    if isinstance(encoder, TableEncoder):
        embeddings, unseen_indicators = _add_table_effects(graph, encoder, network.sparse_coef, skips_numbers=True)
        return [add_network_scores(graph, network, add_table_numbers(graph, encoder), embeddings)], unseen_indicators
    X = graph.add_numeric_input("X", encoder.feature_count)
    embeddings = [graph.add_node("MatMul", X, network.sparse_coef.T)] if len(inputs.sparse_features) else []
    numbers = graph.add_node("Gather", X, inputs.numeric_features, axis=1) if len(inputs.numeric_features) else None
    return [add_network_scores(graph, network, numbers, embeddings)], []


def _add_table_effects(
    graph: OnnxGraphBuilder, encoder: TableEncoder, coef: Array, *, skips_numbers: bool = False
) -> tuple[list[str], list[str]]:
    """Return each column's contribution to the scores, and for each string column an indicator of unseen values.

    With ``skips_numbers``, a number's coefficient is 0, so only one with a missing-value indicator contributes.
    """
    _check_columns_are_supported(encoder)
    parse_options = encoder.source_format.parse_options
    effects = []
    unseen_indicators = []
    term_encoder = TermEncoder(graph, parse_options)
    for term in encoder.terms:
        if isinstance(term, PairTerm) or (isinstance(term, SplineTerm) and term.column.kind == "number"):
            effects.append(term_encoder.add_effect(term, coef))
            continue
        assert isinstance(term, NumericTerm | OneHotTerm)
        if isinstance(term, NumericTerm) and term.column.kind == "number":
            if not skips_numbers or len(term.feature_indices) > 1:
                effects.append(_add_numeric_effect(graph, term, parse_options, coef))
            continue
        lookup = build_level_lookup(term, parse_options, coef)
        codes = add_code_lookup(graph, graph.add_string_input(term.column.name), lookup)
        effects.append(graph.add_node("Gather", lookup.effects, codes))
        is_unseen = graph.add_node("Equal", codes, 0)
        unseen_indicators.append(graph.add_node("Cast", is_unseen, to=onnx.TensorProto.DOUBLE))
    return effects, unseen_indicators


def _check_columns_are_supported(encoder: TableEncoder) -> None:
    unsupported = [
        f"{column.name!r} ({UNSUPPORTED_KINDS[column.kind]})"
        for column in encoder.column_schemas
        if column.kind in UNSUPPORTED_KINDS
    ]
    if unsupported:
        raise OptionError(
            f"ONNX export does not support these columns: {', '.join(unsupported)}. "
            f"Train with them under {format_option('ignore')}, or convert them to numbers or categories first."
        )


def _add_numeric_effect(graph: OnnxGraphBuilder, term: NumericTerm, parse_options: ParseOptions, coef: Array) -> str:
    """Return a numeric column's contribution to the scores, with its missing values imputed."""
    column = graph.add_numeric_input(term.column.name)
    missing_mask = add_missing_mask(graph, column, parse_options)
    value_coef, *indicator_coef = coef.T[list(term.feature_indices)]
    missing_effect = value_coef * term.fill_value + sum(indicator_coef)
    return graph.add_node("Where", missing_mask, missing_effect, graph.add_node("Mul", column, value_coef))
