"""The saved form of a `Network`: the ``network`` record of a model file, and the arrays ``network.NAME``."""

import dataclasses
from typing import Annotated, Literal

import msgspec
import numpy as np

from schuss.network.architecture import Architecture
from schuss.network.inputs import HIGH, LOW, InputEncoding
from schuss.network.result import Network
from schuss.schema import build_field_error, check_array, check_field, parse_record
from schuss.training.result import FitResult
from schuss.training.serialization.fields import (
    JsonObject,
    NamedArrays,
    NonNegativeFloat,
    PositiveCount,
    add_prefix,
    to_json_object,
)
from schuss.training.serialization.fit_record import fit_from_dict


class NetworkRecord(msgspec.Struct):
    hidden_sizes: Annotated[tuple[PositiveCount, ...], msgspec.Meta(min_length=1)]
    output_count: PositiveCount
    activation: Literal["relu", "tanh"]
    dtype: Literal["float32", "float64"]
    dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)]
    weight_decay: NonNegativeFloat
    has_moving_average: bool


def network_to_dict(fit: FitResult) -> tuple[JsonObject, NamedArrays]:
    """Return the record and the arrays that store ``fit.network``. Its parameters may be the state's."""
    network = fit.network
    assert network is not None
    architecture = network.architecture
    inputs = network.inputs
    record = NetworkRecord(
        hidden_sizes=architecture.hidden_sizes,
        output_count=architecture.output_count,
        activation=architecture.activation,  # type: ignore[arg-type]
        dtype=architecture.dtype,  # type: ignore[arg-type]
        dropout=network.dropout,
        weight_decay=network.weight_decay,
        has_moving_average=network.has_moving_average,
    )
    arrays = {
        "numeric_features": inputs.numeric_features.astype(np.int64),
        "columns": inputs.columns,
        "table": inputs.table,
        "sparse_scales": inputs.sparse_scales,
    }
    if not np.array_equal(network.params, fit.state.params[0]):
        arrays["params"] = network.params
    return to_json_object(record), add_prefix("network", arrays)


def network_fit_from_dict(fit_object: object, network_object: object, arrays: NamedArrays) -> FitResult:
    """Return the fit with the network that `network_to_dict` stored, or raise `ModelFileError`.

    The kernels check no bounds, so every index and shape is checked here.
    """
    record = parse_record(network_object, NetworkRecord, "network")
    inputs = _parse_inputs(arrays)
    sizes = len(inputs.columns), len(inputs.sparse_scales), record.hidden_sizes, record.output_count
    architecture = Architecture(*sizes, record.activation, record.dtype)
    fit = fit_from_dict(fit_object, arrays, (architecture.stored_count, record.dtype))
    output_count = len(fit.intercept)
    check_field("network.output_count", record.output_count, record.output_count == output_count, str(output_count))
    has_optimizer = fit.config.optimizer is not None or fit.config.missing_options
    check_field("fit.method.optimizer", None, has_optimizer, "an optimizer")
    params = arrays.get("network.params", fit.state.params[0])
    if not np.isfinite(check_array("network.params", params, (architecture.stored_count,), record.dtype)).all():
        raise build_field_error("params", "holds NaN or infinity")
    transform = fit.objective_spec.target_transform
    regularization = record.dropout, record.weight_decay, record.has_moving_average
    network = Network(architecture, inputs, params, transform.center, transform.unit, *regularization)
    return dataclasses.replace(fit, network=network)


def _parse_inputs(arrays: NamedArrays) -> InputEncoding:
    features = check_array("network.numeric_features", arrays.get("network.numeric_features"), (None,), np.int64)
    columns = check_array("network.columns", arrays.get("network.columns"), (None,), np.uint32)
    table = check_array("network.table", arrays.get("network.table"), (4, len(columns)))
    scales = check_array("network.sparse_scales", arrays.get("network.sparse_scales"), (None,))
    feature_count = len(features) + len(scales)
    is_increasing = (np.diff(features, prepend=-1, append=feature_count) > 0).all()
    check_field("network.numeric_features", features, is_increasing, f"increasing indices below {feature_count}")
    has_all = np.array_equal(np.unique(columns), np.arange(len(features))) and np.array_equal(np.sort(columns), columns)
    check_field("network.columns", columns, has_all, f"each index below {len(features)}, in order")
    is_valid = np.isfinite(table[:LOW]).all() and (table[LOW] <= table[HIGH]).all()
    check_field("network.table", table, is_valid, "finite centers and scales, and ordered limits")
    check_field("network.sparse_scales", scales, np.isfinite(scales).all(), "finite numbers")
    return InputEncoding(features, columns, table, scales)
