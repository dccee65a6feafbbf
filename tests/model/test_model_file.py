"""A saved or pickled model is restored exactly, and an invalid file raises a schuss error."""

import copy
import json
import math
import pickle
import random

import numpy as np
import pandas as pd
import pytest

import schuss
from schuss import archive

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")


@pytest.fixture(scope="module")
def table(houses):
    return pd.read_csv(houses)


@pytest.mark.parametrize("target", ["price", "garage", "district"])
@pytest.mark.parametrize("pickled", [False, True], ids=["saved", "pickled"])
def test_restored_model_has_same_predictions_summary_and_update(table, tmp_path, target, pickled):
    model = schuss.train(table, target, optimizer="adam", epochs=3)
    model.save(tmp_path / "m.schuss")
    restored = pickle.loads(pickle.dumps(model)) if pickled else schuss.load(tmp_path / "m.schuss")
    np.testing.assert_array_equal(restored.predict(table), model.predict(table))
    assert (restored.to_dict(), repr(restored)) == (model.to_dict(), repr(model))
    pd.testing.assert_frame_equal(pd.DataFrame(restored.history), pd.DataFrame(model.history))
    np.testing.assert_array_equal(restored.update(table).coef, model.update(table).coef)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("price", {}),
        ("district", {"l1_ratio": 0.5, "class_weight": "balanced"}),
        ("garage", {"optimizer": "adam", "epochs": 2}),
    ],
)
def test_corrupted_contents_with_valid_checksum_raise_only_schuss_errors(table, tmp_path, monkeypatch, target, options):
    schuss.train(table, target, **options).update(table).save(tmp_path / "m.schuss")
    original = archive.read_archive(tmp_path / "m.schuss", "model")
    rng = random.Random(0)
    error_count = 0
    for _ in range(300):
        record, arrays = copy.deepcopy(original)
        corrupt_value(record if rng.random() < 0.8 else arrays, rng)
        monkeypatch.setattr(archive, "read_archive", lambda *_, contents=(record, arrays): contents)
        try:
            model = schuss.load("m.schuss")
            json.dumps([model.summary(), model.to_dict()])
            model.predict(table[:2])
            model.update(table[:20])
        except schuss.SchussError:
            error_count += 1
    assert error_count > 100


@pytest.mark.parametrize(
    ("target", "name", "value"), [("price", "center", math.nan), ("district", "center", 5.0), ("district", "unit", 0.1)]
)
def test_invalid_target_transform_is_named(table, tmp_path, monkeypatch, target, name, value):
    schuss.train(table, target).save(tmp_path / "m.schuss")
    record, arrays = archive.read_archive(tmp_path / "m.schuss", "model")
    record["fit"]["labels"][name] = value
    monkeypatch.setattr(archive, "read_archive", lambda *_: (record, arrays))
    with pytest.raises(schuss.ModelFileError, match=f"`fit.labels.{name}` is"):
        schuss.load("m.schuss")


def corrupt_value(node, rng):
    """Delete or replace one value, at any depth."""
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    value = node[key]
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        corrupt_value(value, rng)
    elif rng.random() < 0.2:
        del node[key]
    elif isinstance(value, np.ndarray):
        node[key] = rng.choice(
            [value[None], value.ravel()[1:], value.astype(bool), value * np.nan, value.astype(np.int8)]
        )
    else:
        node[key] = rng.choice([None, True, -1, 0, 2**70, 0.5, math.nan, "", "x", [], [[]], [1, "x"], {}, {"x": 1}])
