"""CSV output round-trips, and never contains a spreadsheet formula."""

import csv
import io

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schuss.io.csv_writer import CodedColumn, format_csv_header, format_csv_rows


def parse_csv(content):
    return list(csv.reader(io.StringIO(bytes(content).decode(), newline="")))


def test_floats_read_back_exactly():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(500, 2)) * 10.0 ** rng.integers(-300, 300, (500, 2))
    np.testing.assert_array_equal(np.array(parse_csv(format_csv_rows(list(values.T))), float), values)


@pytest.mark.parametrize("text", ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =1", "\t=1", "\r=1", "=\n1", "-1e5+A1"])
def test_formula_is_escaped_in_headers_labels_and_cells(text):
    assert parse_csv(format_csv_header([text, "plain"])) == [[f"'{text}", "plain"]]
    assert parse_csv(format_csv_rows([pa.array([text]), CodedColumn(np.array([1]), ["plain", text])])) == [
        [f"'{text}"] * 2
    ]


@pytest.mark.parametrize("text", ["-1", "+1", "-1.5e-7", "-.5", "-15%", "-$12", "007", "-", "a=b", "Zoë"])
def test_numbers_and_plain_text_are_unchanged(text):
    assert bytes(format_csv_rows([pa.array([text])])).decode() == f"{text}\n"


def test_formula_cannot_start_after_a_semicolon():
    assert bytes(format_csv_rows([pa.array(["a;=1+1"])])) == b'"a;=1+1"\n'


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.none() | st.text('a1,";\r\n\t =-é', max_size=5), max_size=6))
def test_any_text_reads_back_in_its_own_row(texts):
    column = pa.chunked_array([pa.array(["cut off", *texts], pa.string())[1:]])
    rows = parse_csv(format_csv_rows([column, np.arange(len(texts), dtype=float)]))
    expected = [[text or "", str(row)] for row, text in enumerate(texts)]
    assert [[cell.removeprefix("'"), row] for cell, row in rows] == expected


def test_control_characters_are_escaped_only_for_terminal():
    column = pa.array(["\x1b[2J"])
    assert bytes(format_csv_rows([column], for_terminal=True)) == b"\\x1b[2J\n"
    assert bytes(format_csv_rows([column])) == b"\x1b[2J\n"
