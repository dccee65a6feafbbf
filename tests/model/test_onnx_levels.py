"""An ONNX graph recognizes the same variants of a level as `predict`."""

import unicodedata

import numpy as np
import onnxruntime
import pytest

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")


def train_on_levels(levels, **options):
    rng = np.random.default_rng(0)
    targets = np.repeat(rng.normal(size=len(levels)), 3) + rng.normal(0, 0.01, 3 * len(levels))
    table = {"level": np.repeat(np.array(levels, object), 3).tolist(), "y": targets}
    return schuss.train(table, "y", **{"categorical": ["level"]} | options)


def check_predictions(model, variants):
    """Assert that the graph reproduces `predict`, and return its output ``unseen``."""
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    predictions, unseen = session.run(None, {"level": np.array(variants, object)})
    expected = model.predict({"level": variants})
    assert dict(zip(variants, predictions, strict=True)) == pytest.approx(dict(zip(variants, expected, strict=True)))
    return unseen.tolist()


def generate_variants(levels):
    for level in levels:
        mixed_case = "".join(letter.upper() if index % 2 else letter.lower() for index, letter in enumerate(level))
        yield from (level, mixed_case, level.swapcase(), f"{level}      ", f"\t\xa0{mixed_case} \r\n", f"{level}.")
        yield from (level.replace(" ", "   "), unicodedata.normalize("NFD", f"  {level}"), f"{level}x", level[:-1])


@pytest.mark.parametrize(
    "levels",
    [
        ["Oslo", "New York", "Tromsø", "Zürich", "St. John's", "Inc.", "Straße", "İzmir", "ΟΔΟΣ", ""],
        ["a|b", "(c)", "[d]+", "e\\d", "^f$", "g{2}", ".*", "h?", "<=50K"],
        ["aB3x", "Ab3X", "zK9q", "AA", "Aa", "aa"],
        ["NA", "EU", "AS", "SA", ""],
        ["01234", "12", "-3", "4006381333931", "2.5"],
    ],
    ids=["names", "metacharacters", "case-sensitive", "regions", "digits"],
)
def test_padding_and_case_variants_match_predict(levels):
    others = ["Moon", "   n/A ", " NA  ", "na", "  ", "12.0", " 12.0  ", "1234"]
    check_predictions(train_on_levels(levels), [*generate_variants(levels), *others])


def test_codes_without_leading_zeros_match_predict():
    model = train_on_levels(["00501", "02134", "10001", "00000"], categorical=None)
    assert check_predictions(model, ["501", " 0501  ", "2134.0", "0", "10001", "5010"]) == [0, 0, 0, 0, 0, 1]


def test_only_unknown_levels_count_as_unseen():
    model = train_on_levels(["Oslo", "Bergen"])
    assert check_predictions(model, ["oSLo    ", "Oslob", "OsloBergen", "Bergen"]) == [0, 1, 1, 0]
    assert check_predictions(model, ["Oslo", "Bergen"]) == [0, 0]


def test_padded_booleans_match_predict():
    model = train_on_levels(["yes", "no", ""], categorical=None)
    assert check_predictions(model, ["  yEs  ", "fALSE   ", "   ", " n/A  ", "1.0  "]) == [0] * 5


def test_thousands_of_levels_match_predict_within_memory_budget_of_regular_expressions(capfd):
    levels = [f"district {number} of the northern region" for number in range(1500)]
    check_predictions(train_on_levels(levels), list(generate_variants(levels[::150])))
    assert capfd.readouterr().err == ""
