"""Each concurrent update is applied, or fails with an error."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import schuss
from schuss.model.versions import lock_model_file

X = np.random.default_rng(0).normal(size=(100, 2))
Y = X @ [1.0, -2.0] + np.random.default_rng(1).normal(size=100)


@pytest.fixture
def path(tmp_path):
    schuss.train(X, Y).save(tmp_path / "m.schuss")
    return tmp_path / "m.schuss"


def run_threads(function, thread_count):
    barrier = threading.Barrier(thread_count)

    def call_after_barrier(_):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(call_after_barrier, range(thread_count)))


def test_threads_updating_and_saving_one_model_lose_no_rows(path):
    model = schuss.load(path)
    run_threads(lambda: model.update(X, Y).save(path), 8)
    assert model.fit.row_count == schuss.load(path).fit.row_count == 900


def test_concurrent_commands_are_all_applied(tmp_path, houses):
    schuss.train(houses, "price").save(tmp_path / "m.schuss")
    arguments = [sys.executable, "-m", "schuss", "train", houses, "--update", "m.schuss"]
    processes = [subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert schuss.load(tmp_path / "m.schuss").fit.row_count == 2000
    assert [file.name for file in tmp_path.iterdir()] == ["m.schuss"]


def test_each_separately_loaded_update_is_applied_or_raises(path):
    def update_file():
        try:
            schuss.load(path).update(X, Y).save(path)
        except schuss.ModelFileError:
            return False
        return True

    applied_count = sum(run_threads(update_file, 8))
    assert applied_count >= 1
    assert schuss.load(path).fit.row_count == 100 + 100 * applied_count


def test_stale_update_raises_unless_overwrite_is_set(path):
    stale = schuss.load(path).update(X[:10], Y[:10])
    schuss.load(path).update(X, Y).save(path)
    link = path.with_name("link.schuss")
    link.symlink_to(path)
    with pytest.raises(schuss.ModelFileError, match=r"another writer.*overwrite=True"):
        stale.save(link)
    assert schuss.load(path).fit.row_count == 200
    stale.save(path, overwrite=True)
    assert schuss.load(path).fit.row_count == 110


def test_repeated_saves_retraining_and_rollback_are_allowed(path):
    original = schuss.load(path)
    model = schuss.load(path)
    for _ in range(2):
        model.update(X, Y).save(path)
    assert schuss.load(path).fit.row_count == 300
    schuss.train(X[:50], Y[:50]).update(X, Y).save(path)
    assert schuss.load(path).fit.row_count == 150
    original.save(path)
    assert schuss.load(path).fit.row_count == 100


def test_update_from_callback_is_not_silently_discarded():
    model = schuss.train(X, Y)
    with pytest.raises(schuss.OptionError, match="callback updated this model"):
        model.update(X, Y, callback=lambda _: model.update(X[:10], Y[:10]) is None)
    assert model.fit.row_count == 110


def test_file_lock_is_exclusive_although_its_file_is_deleted(path):
    counter = path.with_name("counter")
    counter.write_text("0")

    def increment_counter():
        for _ in range(25):
            with lock_model_file(path):
                with lock_model_file(path):
                    value = int(counter.read_text())
                counter.write_text(str(value + 1))

    run_threads(increment_counter, 4)
    assert counter.read_text() == "100"
