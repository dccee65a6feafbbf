"""Inputs on which other trainers go wrong, through the public calls."""

import numpy as np
import pandas as pd
import pytest

import schuss
from schuss.errors import DataError


@pytest.fixture
def linear_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(500, 2)))
    return frame.assign(y=2 * frame[0] - 3 * frame[1] + rng.normal(0, 0.1, 500))


@pytest.mark.parametrize("options", [{}, {"optimizer": "sgd", "epochs": 1}], ids=["auto", "sgd"])
def test_row_order_in_a_streamed_file_does_not_matter(tmp_path, options):
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1], 15_000)
    frame = pd.DataFrame({"a": rng.normal(1.3 * y), "b": rng.normal(-1.3 * y), "y": y})
    frame.to_csv(path := tmp_path / "sorted.csv", index=False)
    streamed = schuss.train(path, "y", memory="1MB", **options)
    shuffled = schuss.train(frame.sample(frac=1), "y")
    assert streamed.evaluate(path)["accuracy"] == pytest.approx(0.82, abs=0.015)
    if not options:
        assert streamed.converged
        assert streamed.fit.objective == pytest.approx(shuffled.fit.objective, rel=1e-4)


def test_columns_are_matched_by_name(linear_frame):
    model = schuss.train(linear_frame, "y")
    np.testing.assert_array_equal(model.predict(linear_frame[[1, 0]]), model.predict(linear_frame))
    with pytest.raises(schuss.DataError, match="no column '1'"):
        model.predict(linear_frame[[0, "y"]])


def test_unseen_level_gets_mean_coefficient_and_is_counted():
    model = schuss.train({"kind": list("abc") * 20, "y": [10, 20, 30] * 20}, "y")
    with pytest.warns(schuss.DataWarning, match="2 in 'kind'"):
        assert model.predict({"kind": ["z", "c", "q"]}) == pytest.approx([20, 30, 20], abs=1e-3)


@pytest.mark.parametrize("labels", [(0, 1), (1, 2), (-1, 1), ("no", "yes")])
def test_predictions_use_the_original_labels(linear_frame, tmp_path, labels):
    linear_frame.assign(y=np.where(linear_frame.y > 0, *labels[::-1])).to_csv(
        path := tmp_path / "labels.csv", index=False
    )
    assert schuss.train(path, "y").predict({0: [-3, 3], 1: [0, 0]}).tolist() == list(labels)


def test_update_uses_saved_options(linear_frame, tmp_path, command):
    linear_frame.to_csv(tmp_path / "line.csv", index=False)
    schuss.train(linear_frame, "y", loss="squared_error", alpha=0.5).save(tmp_path / "m.schuss")
    assert command("train", "line.csv", "--update", "m.schuss").returncode == 0
    updated = schuss.load(tmp_path / "m.schuss")
    assert (updated.fit.loss_name, updated.fit.alpha) == ("squared_error", 0.5)
    conflict = command("train", "line.csv", "--update", "m.schuss", "--loss", "poisson")
    assert conflict.returncode != 0
    assert "loss" in conflict.stderr


@pytest.mark.parametrize("cell", ["1,5", "inf", "many"])
def test_invalid_cell_is_located_and_output_is_not_overwritten(linear_frame, tmp_path, command, cell):
    linear_frame.astype(object).mask(np.arange(1500).reshape(500, 3) == 301, cell).to_csv(
        tmp_path / "bad.csv", index=False
    )
    (tmp_path / "m.schuss").write_bytes(b"earlier")
    result = command("train", "bad.csv", "--target", "y", "-o", "m.schuss")
    assert result.returncode != 0
    assert f"column '1' holds numbers, but line 102 of bad.csv has '{cell}'" in result.stderr
    assert (tmp_path / "m.schuss").read_bytes() == b"earlier"


def test_missing_exposure_column_error_names_its_role(linear_frame):
    model = schuss.train(linear_frame.assign(y=linear_frame.y.abs(), years=2.0), "y", loss="poisson", exposure="years")
    with pytest.raises(schuss.DataError, match="no column 'years', which held the exposure in training"):
        model.predict(linear_frame)
    for number in 2, "2", "2.0":
        assert model.predict(linear_frame, exposure=number) == pytest.approx(
            model.predict(linear_frame.assign(years=2.0))
        )
    with pytest.raises(schuss.DataError, match="no column 'yrs'"):
        model.predict(linear_frame, exposure="yrs")


def test_column_too_large_to_square_is_named(linear_frame):
    with pytest.raises(schuss.DataError, match="The column 'mass' holds numbers so large"):
        schuss.train(linear_frame.assign(mass=1e200 * linear_frame.y), "y")


def test_exposure_without_a_log_link_is_rejected(linear_frame):
    with pytest.raises(schuss.OptionError, match=r"log link.*'poisson'"):
        schuss.train(linear_frame.assign(years=2.0), "y", exposure="years", loss="mse")


def test_l1_ratio_enables_default_alpha(linear_frame):
    assert schuss.train(linear_frame, "y").alpha == 0
    assert schuss.train(linear_frame, "y", l1_ratio=1).alpha == 1 / 500


def test_model_file_passed_as_data_is_recognized(linear_frame, tmp_path):
    schuss.train(linear_frame, "y").save(tmp_path / "m.schuss")
    with pytest.raises(schuss.DataError, match="is a model, not data"):
        schuss.train(tmp_path / "m.schuss", "y")


def test_update_in_chunks_equals_single_update(linear_frame):
    options = {"optimizer": "sgd", "batch_size": 1, "learning_rate": 0.01, "epochs": 1, "shuffle": False}
    single_update, chunked_updates = (schuss.train(linear_frame[:20], "y", **options) for _ in range(2))
    single_update.update(linear_frame)
    for start in range(0, 500, 100):
        chunked_updates.update(linear_frame[start : start + 100])
    assert single_update.history["step"][-1] == 520
    np.testing.assert_allclose(single_update.coef, chunked_updates.coef, rtol=1e-12)


def test_all_house_prices_columns_train(shared_data):
    model = schuss.train(shared_data / "house_prices" / "train.csv", "SalePrice")
    assert "Neighborhood=NoRidge" in model.feature_names
    with pytest.warns(schuss.DataWarning):
        predictions = model.predict(shared_data / "house_prices" / "test.csv")
    assert np.isfinite(predictions).sum() == 1459


def test_adult_test_file_is_read_despite_its_title_and_dotted_labels(shared_data):
    metrics = schuss.train(shared_data / "adult" / "adult.data.gz", 15).evaluate(
        shared_data / "adult" / "adult.test.gz"
    )
    assert metrics["rows"] == 16_281
    assert metrics["accuracy"] > 0.85


@pytest.mark.parametrize(("separator", "number"), [(";", "1,500"), (";", "1.500"), ("\t", "1,500")])
def test_late_ambiguous_decimal_mark_raises(encode, write, separator, number):
    rows = [f"{row % 7}{separator}{row % 5}" for row in range(3000)]
    path = write("\n".join([f"x{separator}y", *rows, f"{number}{separator}1", ""]))
    with pytest.raises(DataError, match="`decimal="):
        encode(path, "y")
    assert encode(path, "y", decimal=number[1]).X[-1, 0] == 1.5


@pytest.mark.parametrize("task", ["auto", "classification"])
def test_labels_too_long_for_floats_are_never_merged(encode, write, task):
    path = write("x,y\n" + "".join(f"{row}.5,{2**62 + (0, 1, 10**6)[row % 3]}\n" for row in range(60)))
    with pytest.raises(DataError, match="`categorical`"):
        encode(path, "y", task)
    assert len(encode(path, "y", task, categorical=["y"]).encoder.classes) == 3
