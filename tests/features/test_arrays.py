"""Encoding of arrays and sparse matrices, and of their targets, weights and offsets."""

import json

import numpy as np
import pytest
from scipy import sparse

from schuss.data.blocks import Block, Csr, check_finite
from schuss.errors import DataError, OptionError
from schuss.features.datasets import encode_rows, encoder_from_dict, open_training_data
from schuss.features.matrices import as_matrix
from schuss.options import Settings

X = np.array([[1.0, 0, 2], [0, 3, 0], [4, 0, 0], [0, 0, 5]])
Y = [0.5, 1.5, 2.5, 4.0]
SPARSE_TYPES = [getattr(sparse, f"{name}_array") for name in ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")]
CONVERTERS = [
    np.asfortranarray,
    np.ndarray.tolist,
    np.int8,
    np.float16,
    np.float32,
    lambda X: X.astype(">f8"),
    *SPARSE_TYPES,
]


@pytest.mark.parametrize("convert", CONVERTERS)
def test_every_input_format_gives_the_same_rows(encode, convert):
    np.testing.assert_array_equal(encode(convert(X), Y).X, X)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, bool])
@pytest.mark.parametrize("convert", [np.asfortranarray, sparse.csc_array, lambda X: np.repeat(X, 2, 1)[:, ::2]])
def test_other_layouts_are_copied_to_row_major(convert, dtype, threads, monkeypatch):
    monkeypatch.setattr("schuss.data.memory_layout.MIN_VALUES_PER_THREAD", 50)
    rows = np.random.default_rng(0).integers(-1, 2, (101, 4)).astype(dtype)
    with open_training_data(convert(rows), np.arange(101.0), Settings.parse({"threads": threads}), "auto") as (
        _,
        source,
    ):
        copy = source.load_block(0).X
    np.testing.assert_array_equal(copy, rows.astype(np.float32 if dtype == np.float32 else float), strict=True)
    assert copy.flags.c_contiguous


def test_first_order_optimizer_keeps_sparse_rows_sparse():
    matrix = sparse.csc_array(np.ones((100, 2)))
    with open_training_data(matrix, np.arange(100.0), Settings.parse({"optimizer": "adam"}), "auto") as (_, source):
        assert isinstance(source.load_block(0).X, Csr)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_row_major_float_input_is_not_copied(dtype):
    array = X.astype(dtype)
    matrix = sparse.csr_array(X.astype(dtype))
    matrix.indices = matrix.indices.astype(np.int64)
    matrix.indptr = matrix.indptr.astype(np.int64)
    with open_training_data(array, Y, Settings(), "auto") as (_, source):
        assert source.load_block(0).X is array
    with open_training_data(matrix, Y, Settings(), "auto") as (_, source):
        assert np.shares_memory(source.load_block(0).X.data, matrix.data)
        assert np.shares_memory(source.load_block(0).X.indices, matrix.indices)


def test_duplicate_entries_are_summed_in_a_copy(encode):
    matrix = sparse.csr_array((np.int8([100, 100, 1]), [1, 1, 0], [0, 2, 3]))
    assert encode(matrix, [1.0, 2.0]).X.tolist() == [[0, 200], [1, 0]]
    assert matrix.nnz == 3


@pytest.mark.parametrize(
    "labels",
    [
        np.array(values)
        for values in ([1, 2], [-1.0, 1.0], [False, True], ["ham", "spam"], [b"a", b"b"], ["a", "b", "c"])
    ]
    + [np.array(["no", "yes"], object), np.array([3, 7], np.uint8)],
)
def test_labels_keep_their_dtype_and_values(encode, labels):
    y = np.random.default_rng(0).choice(labels, 5000)
    encoded = encode(np.zeros((5000, 1)), y)
    restored = encoder_from_dict(json.loads(json.dumps(encoded.encoder.to_dict())))
    assert restored.classes.dtype == labels.dtype
    np.testing.assert_array_equal(restored.classes[encoded.y.astype(int)], y)


def test_a_class_that_sampling_misses_is_found(encode):
    y = np.arange(100_000) % 2
    y[77_777] = 9
    assert encode(np.zeros((len(y), 1)), y, "classification").encoder.classes.tolist() == [0, 1, 9]


def test_auto_takes_numbers_as_classes_only_if_two_values_repeat(encode):
    assert encode([1, 2], [2, 3]).encoder.classes is None
    assert encode([1, 2, 3], [2, 3, 3]).encoder.classes.tolist() == [2, 3]
    encoded = encode(np.arange(30), np.arange(30) % 3)
    assert encoded.encoder.classes is None
    assert "log_loss" in encoded.notes


def test_zero_weight_rows_are_dropped_before_target_validation(encode):
    encoded = encode(X, [0, np.nan, 1, 1], weight=[1, 0, 2, 1])
    assert (encoded.X.tolist(), encoded.encoder.classes.tolist()) == (X[[0, 2, 3]].tolist(), [0, 1])


def test_exposure_enters_as_a_logarithm_and_is_needed_again():
    with open_training_data(X, Y, Settings.parse({"offset": Y, "exposure": [1, 2, 3, 4]}), "auto") as (encoder, source):
        np.testing.assert_allclose(source.load_block(0).offset, Y + np.log([1, 2, 3, 4]))
    with pytest.raises(DataError, match="exposure"):
        next(encode_rows(encoder, X, offset=0))


@pytest.mark.parametrize(
    ("data", "target", "options", "message"),
    [
        (X, Y[:3], {}, "4 rows, but the target has 3"),
        (X[:0], [], {}, "no rows"),
        (X, [1, 1, 1, 1], {}, "One class"),
        (X, [1, np.inf, 2, 3], {}, "inf in row 1"),
        (X, X[:, :2], {}, r"shape is \(4, 2\)"),
        (X, ["a", None, "b", "a"], {}, "missing values"),
        (X, Y, {"weight": [1, 1, -2, 1]}, "negative, but it is -2 in row 2"),
        (X, Y, {"weight": [0] * 4}, "Every weight is zero"),
        (X, Y, {"exposure": [1, 0, 1, 1]}, "positive"),
        (X, "y", {}, "no column named"),
        (X + 1j, Y, {}, "complex"),
        ([[1, 2], [3]], [1, 2], {}, "one length"),
    ],
)
def test_invalid_input_error_names_the_problem(encode, data, target, options, message):
    with pytest.raises((DataError, OptionError), match=message):
        encode(data, target, **options)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_a_nonfinite_value_is_located(convert):
    invalid = X.copy()
    invalid[3, 2] = np.nan
    block = Block(as_matrix(convert(invalid)))
    check_finite(block.slice_rows(0, 3))
    with pytest.raises(DataError, match="NaN in row 3, column 2"):
        check_finite(block.slice_rows(1, 4), first_row=1)


def test_column_options_make_an_array_a_table(encode):
    encoded = encode(X, Y, categorical=["x1"], ignore=["x2"])
    assert encoded.names == ["x0", "x1=0", "x1=3"]
    np.testing.assert_array_equal(encoded.new_rows(X), encoded.X)


def test_a_model_of_arrays_reads_a_file_by_position(encode, write):
    assert encode(X, Y).new_rows(write("id,a,b,c\nk,1,2,3\n"), keep=["id"]).tolist() == [[1, 2, 3]]
