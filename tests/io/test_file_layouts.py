"""Layouts of text files: totals, aligned columns, row names, ARFF, and the options that new files inherit."""

import numpy as np
import pytest

import schuss
from schuss.cluster.file_ranges import split_table
from schuss.errors import DataError, OptionError
from schuss.features.datasets import open_training_data
from schuss.io.delimited.reader import DelimitedFile
from schuss.io.table import TableHints
from schuss.io.text_file import TextFile
from schuss.options import Settings

FEATURES = np.random.default_rng(0).uniform(1, 120, (30, 2)).round(1)
ROWS = [(a, b, round(2 * a - b + 5, 1)) for a, b in FEATURES.tolist()]
BODY = "".join(f"{a},{b},{y}\n" for a, b, y in ROWS)
CLEAN = "a,b,y\n" + BODY
BRANDS = "brand,x,y\nBP,9,18\nEsso,7,14\nShell,8,17\n"


def format_rows(template):
    return "".join(template.format(*row, number=number) + "\n" for number, row in enumerate(ROWS, 1))


@pytest.mark.parametrize(
    "text",
    [
        BRANDS + "Total,3,6\n",
        BRANDS + "Sum,25,51\n",
        "brand,is_new,y\nBP,0,18\nEsso,1,14\nShell,0,17\nTotal,1,6\n",
        "brand,fines,y\nBP,0,18\nEsso,0,14\nShell,0,17\nTotal,0,6\n",
    ],
)
def test_last_row_labeled_total_is_data_unless_it_is_a_sum(encode, write, text):
    assert len(encode(write(text)).y) == 4


@pytest.mark.parametrize(
    "text",
    [
        BRANDS + "Total,24,49\n",
        BRANDS + "Total,,\n",
        BRANDS + "Grand total:,8,49\n",
        BRANDS.replace("BP", "Total") + "Total,,49\n",
        "brand;x;y\nBP;33,3%;1,5\nEsso;33,3%;2\nShell;33,3%;3\nTotal;100,0%;\n",
        "brand x y\nBP    9 18\nEsso  7 14\nShell 8 17\nTotal 24 49\n",
    ],
)
def test_row_of_totals_is_left_out_and_reported(encode, write, text):
    encoded = encode(write(text))
    assert len(encoded.y) == 3
    assert "row of totals" in encoded.notes


def test_total_is_checked_against_all_chunks(encode, write):
    body = "shop,y\n" + "".join(f"{'ab'[n % 2]},{n}\n" for n in range(40_000))
    assert len(encode(write(body + f"Total,{sum(range(40_000))}\n"), memory="1MB").y) == 40_000
    assert len(encode(write(body + "Total,39000\n"), memory="1MB").y) == 40_001


@pytest.mark.parametrize(("total", "row_count"), [(30_000, 10_000), (9000, 10_001)])
def test_total_in_the_last_shard_is_checked_against_the_whole_file(write, total, row_count):
    path = write("shop   y\n" + "a      2\nb      4\n" * 5000 + f"Total  {total}\n")
    shards = split_table(DelimitedFile(TextFile(path.name, path), Settings(), TableHints(["y"])), 3)
    assert len(shards) == 3
    assert (
        sum(len(read_batch().columns[0]) for shard in shards for read_batch in shard.iter_stored_tasks([1], 2**20))
        == row_count
    )


def test_subtotals_are_rejected(encode, write):
    with pytest.raises(DataError, match=r"subtotals.*line 4 of"):
        encode(write("shop,y\na,1\nb,2\nNorth total,3\nc,4\nd,6\nSouth total,10\nGrand Total,13\n"))


def test_format_1_checkpoint_still_drops_a_labeled_last_row(write):
    with open_training_data(write(BRANDS + "Total,3,6\n"), "y", Settings(defaults_version=1), "auto") as (_, source):
        assert sum(source.block_sizes) == 3


LAYOUTS = {
    "aligned": (format_rows("{:7.1f}{:7.1f}{:8.1f}"), 3),
    "aligned with a tab": (format_rows('{2:<8}{0:<8}{1}\t"the  same"'), 1),
    "aligned decimal commas": (format_rows("{:7.1f}{:7.1f}{:8.1f}").replace(".", ","), 3),
    "aligned header": ("   a      b   y \r\n" + format_rows("{:7.1f}{:7.1f}{:8.1f}\r"), "y"),
    "savetxt": ("# a b y\n" + format_rows("{:.5e} {:.5e} {:.5e}"), "y"),
    "row names": ('"a","b","y"\n' + format_rows('"{number}",{},{},{}'), "y"),
    "write.table": ('"a" "b" "y"\n' + format_rows('"{number}0" {} {} {}'), "y"),
    "unquoted row names": ("a\tb\ty\n" + format_rows("gene{number}\t{}\t{}\t{}"), "y"),
    "arff": ("% note\n@RELATION r\n" + "".join(f"@attribute {name} real\n" for name in "aby") + "@data\n" + BODY, "y"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_the_clean_features(encode, write, layout):
    text, target = LAYOUTS[layout]
    path = write(text)
    encoded = encode(path, target)
    np.testing.assert_array_equal(encoded.X[:, :2], FEATURES)
    np.testing.assert_array_equal(encoded.y, [row[2] for row in ROWS])
    np.testing.assert_array_equal(encoded.new_rows(path), encoded.X)
    assert "row_id" not in encoded.names


def test_spaces_within_values_are_not_separators(encode, write):
    assert encode(write("1 200\t5\n2 400\t7\n3 100\t8\n"), 2).X.ravel().tolist() == [1200, 2400, 3100]
    encoded = encode(write("net weight,y\n1 kg,5\n2 kg,7\n3 kg,8\n"))
    assert encoded.new_rows(write("net weight\n4 kg\n5 kg\n")).ravel().tolist() == [4, 5]


def test_single_space_separator_keeps_empty_fields(encode, write):
    assert encode(write("a b y\n1 2 3\n4  6\n7 8 9\n"), separator="space").column("b=(missing)") == [0, 1, 0]


def test_unquoted_decimal_comma_is_not_taken_for_row_names(encode, write):
    with pytest.raises(DataError, match=r"3 columns, but line 2 .* has 4"):
        encode(write("id,x,y\n1,4,2,5\n2,6,3,5\n3,7,1,5\n"))


def test_arff_quotes_missing_values_and_nominal_integers(encode, write):
    header = "@relation r\n@attribute 'home town' string\n@attribute zone {1, 2}\n@attribute y numeric\n@data\n"
    encoded = encode(write(header + '\'Oslo, east\',1,2\n% note\n"O\\"Hare", 2 ,3\n?,1,5\n'))
    assert encoded.names == ["home town=(missing)", 'home town=O"Hare', "home town=Oslo, east", "zone=1", "zone=2"]
    with pytest.raises(DataError, match=r"Line 6 .* sparse ARFF"):
        encode(write(header + "{0 a, 2 1}\n"))


@pytest.mark.parametrize(
    ("text", "line"),
    [(CLEAN * 2, 32), ("\ufeffcolour,y\r\nred,a\r\nblue,b\r\nred,b\r\n" * 2, 5)],
    ids=["numbers", "text"],
)
def test_repeated_header_is_named(encode, write, text, line):
    with pytest.raises(DataError, match=f"header is repeated in line {line} of"):
        encode(write(text))


def test_row_that_contains_the_header_text_is_data(encode, write):
    assert len(encode(write("a,y\nsea,yes\nlake,no\nsea,no\n")).y) == 3


@pytest.mark.parametrize("text", ["2 1:1\n1,3 1:2\n", "1,3 1:1 2:4\n2 1:2\n"])
def test_multi_label_libsvm_is_rejected(encode, write, text):
    with pytest.raises(DataError, match=r"'1,3'.*multi-label"):
        encode(write(text), None)


def test_libsvm_exponent_may_be_upper_case(encode, write):
    encoded = encode(write("1.0E-4 1:1.0E-4\n2 1:3\n5 1:4\n"), None)
    assert (encoded.X[0, 0], encoded.y[0]) == (1e-4, 1e-4)


TOWNS = "town,y\nÅre,1\nOslo,2\nÅre,4\n"
INHERITED = {
    "separator": (CLEAN.replace(",", "~"), {"separator": "~"}, CLEAN),
    "cp1252": (TOWNS.encode("cp1252"), {"encoding": "cp1252"}, TOWNS),
    "utf-16": (TOWNS.encode("utf-16"), {"encoding": "utf-16"}, TOWNS),
    "quoting": ('town,y\n"a,1\nb,2\nb,4\n', {"quoting": False}, '"town","y"\n"""a",1\n"b",2\n"b",4\n'),
    "decimal": ("x;y\n1.200;1\n3;2\n4.500;4\n", {"decimal": ","}, "x;y\n1200.0;1\n3;2\n4500;4\n"),
    "skip_rows": ("note,1,2\n" * 40 + CLEAN, {"skip_rows": 40}, CLEAN),
    "column_names": (BODY, {"column_names": ["a", "b", "y"]}, "b,a\n" + format_rows("{1},{0}")),
    "names without the target": (BODY, {"column_names": ["a", "b", "y"]}, format_rows("{0},{1}")),
    "replaced header": ("p,q,r\n" + BODY, {"column_names": ["a", "b", "y"]}, "q,p\n" + format_rows("{1},{0}")),
    "skipped header": ("p,q,r\n" + BODY, {"column_names": ["a", "b", "y"], "skip_rows": 1}, BODY),
}


@pytest.mark.parametrize("case", INHERITED)
def test_training_options_apply_unless_the_new_file_shows_otherwise(write, tmp_path, case):
    content, options, other_content = INHERITED[case]
    path = write(content)
    schuss.train(path, "y", **options).save(tmp_path / "model.schuss")
    model = schuss.load(tmp_path / "model.schuss")
    expected = model.predict(path, **options)
    assert len(expected) in (3, 30)
    np.testing.assert_array_equal(model.predict(path), expected)
    np.testing.assert_array_equal(model.predict(write(other_content, "other.csv")), expected)


@pytest.mark.parametrize("text", [BODY, CLEAN, "p,q,r\n" + BODY, BODY.replace("\n", ",\n")], ids=range(4))
def test_column_names_name_the_columns(encode, write, text):
    encode(write(text), column_names=["a", "b", "y"]).assert_same(encode(write(CLEAN)))


def test_value_equal_to_a_column_name_is_not_a_header(encode, write):
    assert len(encode(write("rare,y\nred,n\nred,y\nred,n\n"), column_names=["colour", "y"]).y) == 4


def test_skip_rows_keeps_line_numbers(encode, write):
    with pytest.raises(DataError, match=r"line 34 of"):
        encode(write('an "open quote\n\n' + CLEAN + "1,2\n"), skip_rows=2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"column_names": ["a", "y"]}, DataError, "3 columns, but `column_names` has 2"),
        ({"column_names": ["a", "b", "c", "y"]}, DataError, "3 columns, but `column_names` has 4"),
        ({"column_names": ["a", "a", "y"]}, OptionError, "distinct"),
        ({"skip_rows": 31}, DataError, "fewer lines than `skip_rows=31`"),
    ],
)
def test_options_that_do_not_fit_the_file_are_rejected(encode, write, options, error, message):
    with pytest.raises(error, match=message):
        encode(write(BODY), **options)


def test_cell_quoted_in_an_error_works_as_a_missing_value(encode, write):
    cell = "see the attached note, " * 11 + "ok"
    path = write(CLEAN + f'"{cell}",1,2\n')
    with pytest.raises(DataError) as error:
        encode(path)
    assert repr(cell) in str(error.value)
    assert sum(encode(path, missing=[cell]).column("a=(missing)")) == 1


def test_unsplit_column_is_rejected_as_a_target(encode, write):
    path = write(format_rows("{2}  {0}  {1}\tmodel"))
    with pytest.raises(DataError, match="`separator"):
        encode(path, 1, separator="tab")
