"""A name is suggested only for a likely misspelling."""

import pandas as pd
import pytest

import schuss
from schuss.errors import format_suggestion


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("prise", "price"),
        ("pirce", "price"),
        ("prices", "price"),
        ("PRICE", "price"),
        ("sale type", "SaleType"),
        ("di", "id"),
        ("yy", "y"),
        ("lerning_rte", "learning_rate"),
        ("sensr1", "sensor1"),
    ],
)
def test_typing_error_gets_suggestion(name, expected):
    choices = ["id", "y", "price", "SaleType", "learning_rate", "sensor2", "sensor1"]
    assert format_suggestion(name, choices) == f"Did you mean {expected!r}?"


@pytest.mark.parametrize(
    ("name", "choice"),
    [
        ("SalePrice", "SaleType"),
        ("y", "x"),
        ("id", "paid"),
        ("sensor1", "sensor2"),
        ("sales_2023.csv", "sales_2024.csv"),
        ("min_temp", "max_temp"),
        ("GarageCars", "GarageArea"),
    ],
)
def test_different_name_gets_list_of_choices(name, choice):
    assert format_suggestion(name, [choice, "other"]) == f"Choose from {choice!r}, 'other'."


def test_unknown_flag_without_similar_one_points_to_help(command, houses):
    assert "See 'schuss train --help'" in command("train", houses, "--max-iter", "5").stderr


@pytest.fixture
def sales(tmp_path):
    """A table of sales, whose model is saved as m.schuss."""
    table = pd.DataFrame(
        {"area": [1, 2, 4, 8], "SaleType": list("abab"), "SalePrice": [3.0, 5, 9, 18], "n": [1, 2, 3, 4]}
    )
    schuss.train(table, "SalePrice", weight="n").save(tmp_path / "m.schuss")
    return table


@pytest.mark.parametrize("header", [True, False])
def test_evaluate_without_target_points_to_predict(command, sales, header):
    sales.drop(columns="SalePrice").to_csv("new.csv", index=False, header=header)
    status, _, error = command("evaluate", "m.schuss", "new.csv", f"--header={header}")
    assert status == 1
    assert "use 'schuss predict'" in error
    assert "SaleType" not in error
    with pytest.raises(schuss.DataError, match="use `predict`"):
        schuss.load("m.schuss").evaluate("new.csv", header=header)


def test_evaluate_with_misspelled_target_gives_working_flag(command, sales):
    sales.rename(columns={"SalePrice": "SalePrise"}).to_csv("new.csv", index=False)
    assert "--target SalePrise" in command("evaluate", "m.schuss", "new.csv").stderr
    assert command("evaluate", "m.schuss", "new.csv", "--target", "SalePrise").returncode == 0


@pytest.mark.filterwarnings("default")
def test_advice_for_absent_weight_works_in_command(command, sales):
    sales.drop(columns="n").to_csv("new.csv", index=False)
    warned = command("evaluate", "m.schuss", "new.csv")
    assert "--weight 1.0 for equal weights" in warned.stderr
    assert command("evaluate", "m.schuss", "new.csv", "--weight", "1.0") == (0, warned.stdout, "")
