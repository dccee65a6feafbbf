"""A number such as 1,250 in new rows or a later file is read correctly or rejected, never 1,000 times off."""

import json

import openpyxl
import pandas as pd
import pytest

import schuss
from schuss.errors import DataError
from schuss.features.datasets import encode_rows

POINTS = "kg,y\n" + "".join(f"{1 + n / 20:.2f},{10 + n / 2}\n" for n in range(40))
COMMAS = POINTS.replace(",", ";").replace(".", ",")
LARGE_POINTS = "kg,y\n" + "".join(f"{900.5 + 20 * n},{n}.5\n" for n in range(40))
LARGE_COMMAS = LARGE_POINTS.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(
    ("training", "new"),
    [
        (POINTS, "kg;y\n1,250;12\n2,125;21\n"),
        (POINTS, "kg\ty\n1,250\t12\n2\t20\n3\t30\n"),
        (POINTS, 'kg,y\n"1,250",12\n"2,125",21\n'),
        (POINTS, "kg;y\n" + "2;20\n" * 3000 + "1,250;12\n"),
        (COMMAS, "kg;y\n1.250;12\n2.125;21\n"),
        (LARGE_COMMAS, 'kg,y\n"1,250",12\n'),
    ],
    ids=["semicolons", "tabs", "quoted", "late", "same separator", "thousands"],
)
def test_ambiguous_numbers_that_contradict_training_are_rejected(write, training, new):
    first = write(training)
    second = write(new, "new.csv")
    model = schuss.train(first, "y")
    for read_file in (model.predict, model.evaluate, model.update, lambda path: schuss.train([first, path], "y")):
        with pytest.raises(DataError, match=r"new.csv has numbers such as '1[.,]250'.*`decimal=','`"):
            read_file(second)


@pytest.mark.parametrize(
    ("training", "new", "expected"),
    [
        (COMMAS, "kg,y\n1.250,12\n2.125,21\n", [1.25, 2.125]),
        (COMMAS, "kg;y\n1,250;12\n2,125;21\n", [1.25, 2.125]),
        (COMMAS, "kg\ty\n1,250\t12\n", [1.25]),
        (POINTS, "kg;y\n1.250;12\n", [1.25]),
        (POINTS, "kg;y\n1,250;12\n2,5;25\n", [1.25, 2.5]),
        (POINTS, 'kg,y\n3,1\n5,1\n"1,250",12\n', [3, 5, 1250]),
        (LARGE_POINTS, 'kg,y\n"1,250",12\n', [1250]),
        (LARGE_POINTS, "kg,y\n1.250,12\n", [1.25]),
        (LARGE_COMMAS, "kg;y\n1.250;12\n", [1250]),
    ],
)
def test_numbers_that_agree_with_training_or_show_their_mark_are_read(encode, write, training, new, expected):
    first = write(training)
    second = write(new, "new.csv")
    assert encode(first).new_rows(second).ravel().tolist() == expected
    assert encode([first, second]).column("kg")[40:] == expected


def test_decimal_option_resolves_ambiguous_new_rows(write):
    model = schuss.train(write(POINTS), "y")
    assert model.predict(write("kg;y\n1,250;12\n2,125;21\n"), decimal=",") == pytest.approx([12.5, 21.25])


def test_category_with_ambiguous_digits_is_not_rejected(encode, write):
    encoded = encode(write('size,y\n"1,250",1.5\nS,2\nM,3\nL,4\n'))
    assert encoded.new_rows(write("size;y\n1,250;1\n")).tolist() == encoded.X[:1].tolist()


def save_workbook(cells, path):
    book = openpyxl.Workbook()
    for cell in ["kg", *cells]:
        book.active.append([cell])
    book.save(path)
    return path


def save_json_lines(cells, path):
    path.write_text("".join(json.dumps({"kg": cell}) + "\n" for cell in cells))
    return path


def make_frame(cells, path):
    return pd.DataFrame({"kg": cells})


@pytest.mark.parametrize("make_source", [save_workbook, save_json_lines, make_frame])
@pytest.mark.parametrize(("cells", "expected"), [([1.234, 1.875], [1.234, 1.875]), ([1.234, "2,5"], [1.234, 2.5])])
def test_typed_number_is_never_parsed_as_text(encode, write, tmp_path, make_source, cells, expected):
    encoded = encode(write(LARGE_COMMAS))
    source = make_source(cells, tmp_path / "new")
    assert encoded.new_rows(source).ravel().tolist() == expected
    (batch,) = encode_rows(encoded.encoder, source, keep=["kg"], decimal=",")
    assert batch.block.X.ravel().tolist() == expected
    assert batch.passthrough_columns["kg"].to_pylist() == [str(cell) for cell in cells]
