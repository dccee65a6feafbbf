"""Write the golden files with the last release of format 1, commit bffe4be, unpacked in RELEASE:

    PYTHONPATH=RELEASE/src python -m tests.golden.write [CASE...]

Existing inputs are kept. Never rewrite a golden file to make a test pass: users hold files like it.
"""

import contextlib
import itertools
import json
import sys
import warnings
from unittest import mock

import schuss
from schuss import archive
from schuss.training.checkpoint import Checkpoint
from tests.golden.cases import CASES, DIRECTORY, INPUT_DIRECTORY
from tests.golden.inputs import write_inputs


class Interruption(Exception):
    pass


def write_checkpoint(case, path):
    """Interrupt the run after ``case.save_count`` saves, and return the number of epochs that the checkpoint holds."""
    save = Checkpoint.save
    counter = itertools.count(1)

    def save_and_interrupt(checkpoint, state):
        checkpoint.due = 0
        save(checkpoint, state)
        if next(counter) == case.save_count:
            raise Interruption

    path.unlink(missing_ok=True)
    with mock.patch.object(Checkpoint, "save", save_and_interrupt), contextlib.suppress(Interruption):
        case.train_model(checkpoint=path)
    state = archive.read(path, "checkpoint")[0]["state"]
    assert not state["stop_reason"], f"{path.name} holds a finished run"
    return state["epoch"]


def write_case(name, case):
    """Write one case's model and checkpoint, and return the values that the tests expect."""
    model = case.train_model()
    model.save(DIRECTORY / "models" / f"{name}.schuss")
    data, target = case.get_arguments(new=True)
    expected = {
        "solver": model.solver,
        "loss": model.fit.loss_name,
        "alpha": model.alpha,
        "objective": model.objective,
        "stop_reason": model.stop_reason,
        "row_count": model.fit.rows,
        "feature_count": len(model.feature_names),
        "feature_names": model.feature_names[:100],
        "scores": case.compute_scores(model).tolist(),
        "predictions": model.predict(data)[:30].tolist(),
    }
    if case.save_count:
        expected["checkpoint_epoch"] = write_checkpoint(case, DIRECTORY / "checkpoints" / f"{name}.schuss")
    case.update_model(model)
    expected["updated_scores"] = case.compute_scores(model).tolist()
    expected["updated_metrics"] = model.evaluate(data, target)
    return expected


def main(names):
    assert archive.VERSION == 1, f"{schuss.__file__} writes format {archive.VERSION}"
    warnings.simplefilter("ignore", schuss.DataWarning)
    if not INPUT_DIRECTORY.exists():
        write_inputs(INPUT_DIRECTORY)
    for subdirectory in ("models", "checkpoints", "expected"):
        (DIRECTORY / subdirectory).mkdir(exist_ok=True)
    for name in names or CASES:
        expected = write_case(name, CASES[name])
        (DIRECTORY / "expected" / f"{name}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
