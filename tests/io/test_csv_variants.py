"""Common variants of a CSV file give the rows of the clean file, or an error that names the cause."""

import json
import unicodedata

import numpy as np
import pytest

from schuss.errors import DataError
from schuss.features.datasets import encode_rows

CLEAN = """area,town,sold,y
1200.5,Oslo,2024-01-31,10.25
-80,Åre,2024-02-01,20
,Oslo,2023-12-13,30.5
64,,2024-03-05,41
2500,Åre,2024-07-04,17
"""
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def replace_dates(*dates):
    text = CLEAN
    for line, date in zip(BODY.splitlines(), dates, strict=True):
        text = text.replace(line.split(",")[2], f'"{date}"')
    return text


EQUIVALENT_FILES = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1200", "1.200").replace("2500", "2.500"),
    "thousands spaces": EUROPEAN.replace("1200", "1\N{NO-BREAK SPACE}200"),
    "dollars": CLEAN.replace("1200.5", '"$1,200.50"').replace("-80", "($80)").replace("2500", '"2,500"'),
    "minus sign": CLEAN.replace("-80", "\N{MINUS SIGN}80"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows and columns": CLEAN.replace("\n", ",,\n") + ",,,,,\n" * 3,
    "separator after the rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "separator after the header only": HEADER + ",\n" + BODY,
    "title": "Sales, by town\n\n" + CLEAN,
    "padded title": "Sales,,,\nExported,2024-08-01,,\n,,,\n" + CLEAN,
    "details that name the target": "Target,y\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "totals": CLEAN + "Total,,,118.75\n",
    "spaces": CLEAN.replace(",", " , "),
    "spaces and quotes": CLEAN.replace(",", ", ").replace("Oslo", '"Oslo"'),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "names in capitals": HEADER.upper() + "\n" + BODY,
    "labels in capitals": CLEAN.replace("Oslo", "OSLO", 1),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    **{
        f"missing value {na_value}": CLEAN.replace("\n,", f"\n{na_value},")
        for na_value in ("NA", "n/a", "NaN", "null", "None", "-", "#N/A")
    },
    "day first": replace_dates("31/01/2024", "01/02/2024", "13/12/2023", "05/03/2024", "04/07/2024"),
    "month first": replace_dates("1/31/24", "2/1/24", "12/13/23", "3/5/24", "7/4/24"),
    "dates of all sorts": replace_dates(
        "31.01.2024", "1 Feb 2024", "December 13th, 2023", "2024/3/5", "Thu, 04-Jul-24"
    ),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_variant_gives_the_clean_rows(encode, write, variant):
    clean = encode(write(CLEAN))
    path = write(EQUIVALENT_FILES[variant], "variant.csv")
    assert clean.column("area") == [1200.5, -80, 921.125, 64, 2500]
    encode(path).assert_same(clean)
    np.testing.assert_allclose(clean.new_rows(path, labeled=True), clean.X)


def test_without_a_header_columns_are_numbered(encode, write):
    encoded = encode(write("junk\n" + BODY), 4)
    assert encoded.names[:2] == ["1", "1=(missing)"]
    np.testing.assert_array_equal(encoded.X, encode(write(CLEAN)).X)
    with pytest.raises(DataError, match=r"no header.*1 to 4"):
        encode(write(BODY))


def test_numeric_header_is_distinguished_from_data(encode, write):
    assert encode(write("0,1,2\n.5,1.5,2.5\n.1,.2,.3\n"), 2).y.tolist() == [2.5, 0.3]
    assert encode(write("1,2,3\n4,5,6\n7,8,9\n"), 2).y.tolist() == [2, 5, 8]
    assert encode(write("shop,2019,2020\na,1,2\nb,3,5\n"), 2020).y.tolist() == [2, 5]


def test_header_of_text_only_file_is_not_read_as_data(encode, write):
    body = "".join(f"{label},see you at {n}\n" for n, label in enumerate(["ham", "spam", "ham"] * 4))
    assert len(encode(write(body), 1).y) == 12
    with pytest.raises(DataError, match=r"no column '1'.*'label'.*`header=False`"):
        encode(write("label,message\n" + body), 1)
    assert len(encode(write("rare,first of all\n" + body), 1, header=False).y) == 13


@pytest.mark.parametrize("target", ["x", "y"])
@pytest.mark.parametrize("row_count", [9, 300])
def test_frequent_word_does_not_turn_numbers_into_levels(encode, column_file, target, row_count):
    path = column_file(["unknown" if n % 4 == 2 else n * 1.5 for n in range(row_count)])
    with pytest.raises(DataError, match=r"holds numbers, but line 4 .* 'unknown'.*`missing`"):
        encode(path, target)
    assert encode(path, missing=["unknown"]).names == ["x", "x=(missing)"]


@pytest.mark.parametrize("cells", [[1, 2, 3, "4+"] * 9, [f"A{n}" if n % 4 == 0 else n for n in range(50)] * 2])
def test_codes_that_are_mostly_digits_stay_levels(encode, column_file, cells):
    assert len(encode(column_file(cells)).names) == len(set(cells))


def test_new_rows_without_a_header_may_lack_the_target(encode, write):
    encoded = encode(write("spam\tWin, now\nham\tSee you, Ann\n" * 2), 1, text=[2])
    np.testing.assert_array_equal(encoded.new_rows(write("Win, now\nSee you, Ann\n")), encoded.X[:2])


@pytest.mark.parametrize(
    ("content", "message", "option"),
    [
        (
            replace_dates("01/01/2024", "01/02/2024", "03/12/2023", "05/03/2024", "04/07/2024"),
            "`date_format=",
            "date_format",
        ),
        ("x;y\n1.200;1\n3;2\n4.500;4\n", "`decimal=", "decimal"),
        (CLEAN.encode("cp1252"), "`encoding", "encoding"),
        (CLEAN.replace(",", "~"), "`separator`", "separator"),
        (CLEAN.replace("Oslo", '"Oslo', 1), "line 2 of.*quoting", "quoting"),
        (CLEAN.replace("64", "tbc"), "`missing`", "missing"),
    ],
)
def test_ambiguity_error_names_the_option_that_resolves_it(encode, write, content, message, option):
    with pytest.raises(DataError, match=message):
        encode(write(content))
    value = {"date_format": "%d/%m/%Y", "decimal": ",", "encoding": "cp1252", "separator": "~", "missing": ["TBC"]}
    assert len(encode(write(content), **{option: value.get(option, False)}).y) in (3, 5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (CLEAN + "1,2\n", "4 columns, but line 7 of .* has 2"),
        (CLEAN + "1,Oslo,2024-01-01,1,5\n", "line 7 of .* has 5"),
        (CLEAN.replace("town", "area"), "2 columns named 'area'"),
        (CLEAN.replace(",y", ",yy"), "no column 'y'. Did you mean 'yy'"),
        (CLEAN.encode("utf-16"), "`encoding"),
        (CLEAN.encode("utf-16-le").replace(b"\xc5", b"A"), "`encoding"),
        ("x,y\n1,\n2,NA\n", "2 have no target"),
    ],
)
def test_malformed_file_raises(encode, write, content, message):
    with pytest.raises(DataError, match=message):
        encode(write(content))


def test_tsv_fields_may_contain_hash_and_literal_quotes(encode, write):
    encoded = encode(write('x\ty\n#a\t1\n"b\t2\nc" d\t4\n'))
    assert encoded.names == ['x="b', "x=#a", 'x=c" d']


def test_quoted_line_breaks_span_chunks_and_count_as_lines(encode, write):
    rows = [f'{n},"one\n""two"",\n5\' 3"" {n % 2}",{n}.5\n' for n in range(9000)]
    encoded = encode(write("x,note,y\n" + "".join(rows)), memory="1MB", shuffle=False, categorical=["note"])
    assert (encoded.column("x"), len(encoded.names)) == (list(range(9000)), 3)
    rows[8000] = "eight thousand,a,1\n"
    with pytest.raises(DataError, match="line 24002 of"):
        encode(write("x,note,y\n" + "".join(rows)), memory="1MB")


def test_no_new_row_is_dropped_and_passthrough_text_is_verbatim(encode, write):
    encoded = encode(write(CLEAN))
    (batch,) = encode_rows(
        encoded.encoder, write("id,area,town,sold\n007,1,Oslo,\n,,,\nNA,2,Rome,\n,,,\n"), keep=["id", "area"]
    )
    assert batch.passthrough_columns["id"].to_pylist() == ["007", "", "NA"]
    assert (batch.block.row_count, batch.unseen_counts, batch.missing_counts) == (
        3,
        {"town": 1},
        {"area": 1, "sold": 3},
    )


def test_csv_spectrum(encode, shared_data):
    paths = sorted((shared_data / "csv_spectrum" / "csvs").iterdir())
    assert paths
    for path in paths:
        expected = json.loads((path.parent.parent / "json" / f"{path.stem}.json").read_text(encoding="utf-8"))
        names = list(expected[0])
        model = encode({names[0]: ["p", "p"], "target": [1.5, 2.5]}, "target")
        (batch,) = encode_rows(model.encoder, path, keep=names)
        assert {name: batch.passthrough_columns[name].to_pylist() for name in names} == {
            name: [row[name] for row in expected] for name in names
        }


def write_long_file(write, last_cell):
    """Write several chunks whose column ``x`` counts the rows, except for one NA and ``last_cell``."""
    cells = [*map(str, range(99_999)), last_cell]
    cells[70_000] = "NA"
    return write("x,y\n" + "".join(f"{cell},{row}.5\n" for row, cell in enumerate(cells)) + "Total,7\n")


@pytest.mark.parametrize("cell", ["99999", " 9.9999e4 ", '"99,999"', "$99999"])
def test_formatted_number_after_plain_numbers_is_parsed(encode, write, cell):
    encoded = encode(write_long_file(write, cell))
    expected = np.arange(100_000.0)
    expected[70_000] = np.delete(expected, 70_000).mean()
    np.testing.assert_allclose(encoded.column("x"), expected, rtol=1e-12)
    assert np.flatnonzero(encoded.column("x=(missing)")).tolist() == [70_000]


@pytest.mark.parametrize("cell", ["1e999", "-Infinity", "0x10"])
def test_error_quotes_late_nonfinite_cell_verbatim(encode, write, cell):
    with pytest.raises(DataError, match=f"line 100001 .* has '{cell}'"):
        encode(write_long_file(write, cell))


def test_codes_after_numeric_prefix_keep_their_text(encode, write):
    codes = ["007"] * 100 + ["7.50", "A", "B", "C", "D"] * 20
    encoded = encode(write("x,y\n" + "".join(f"{code},{row}.5\n" for row, code in enumerate(codes))), memory="1MB")
    assert encoded.names == ["x=007", "x=7.50", "x=A", "x=B", "x=C", "x=D"]
