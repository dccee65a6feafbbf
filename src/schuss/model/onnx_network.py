"""The ONNX nodes of a network's layers. They compute what `schuss.network.result.Network.compute_scores` does."""

from typing import TYPE_CHECKING

import numpy as np

from schuss.features.table_encoder import TableEncoder
from schuss.features.terms.numeric import NumericTerm
from schuss.model.onnx_terms import TermEncoder
from schuss.network.inputs import CENTER, HIGH, INVERSE_SCALE, LOW
from schuss.network.result import Network

if TYPE_CHECKING:
    from schuss.model.onnx_export import OnnxGraphBuilder

ACTIVATION_OPERATORS = {"relu": "Relu", "tanh": "Tanh"}


def add_table_numbers(graph: "OnnxGraphBuilder", encoder: TableEncoder) -> str | None:
    """Return a matrix of a table's numeric features, in order and with missing values imputed, or None without any."""
    term_encoder = TermEncoder(graph, encoder.source_format.parse_options)
    terms = sorted((term for term in encoder.terms if isinstance(term, NumericTerm)), key=_get_first_feature)
    columns = [term_encoder.add_margin_slots(term)[0].values for term in terms]
    return graph.add_node("Concat", *columns, axis=1) if columns else None


def _get_first_feature(term: NumericTerm) -> int:
    return term.feature_indices[0]


def add_network_scores(graph: "OnnxGraphBuilder", network: Network, numbers: str | None, embeddings: list[str]) -> str:
    """Return the scores, given the numeric features and the terms of the first layer's sums from the other features."""
    add_node = graph.add_node
    first_layer, *later_layers = network.layers
    terms = list(embeddings)
    if numbers is not None:
        table = network.inputs.table
        inputs = add_node("Gather", numbers, network.inputs.columns.astype(np.int64), axis=1)
        inputs = add_node("Mul", add_node("Sub", inputs, table[CENTER]), table[INVERSE_SCALE])
        inputs = add_node("Min", add_node("Max", inputs, table[LOW]), table[HIGH])
        terms.append(add_node("MatMul", inputs, first_layer.weights[: network.architecture.dense_count]))
    sums = add_node("Sum", *terms, first_layer.biases)
    for weights, biases in later_layers:
        activations = add_node(ACTIVATION_OPERATORS[network.architecture.activation], sums)
        sums = add_node("Add", add_node("MatMul", activations, weights), biases)
    return sums
