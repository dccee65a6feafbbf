"""What `compare` reports and draws for seeds, for a grid of options, and for runs that diverge."""

import numpy as np
import pytest
from matplotlib.colors import to_hex

import schuss

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = X @ [1, -1, 2] + RNG.normal(size=60)
OPTIONS = {"learning_rate": 0.05, "epochs": 10}


def get_crosses(ax):
    return [line for line in ax.lines if line.get_marker() == "X" and not line.get_clip_on()]


def test_seeds_are_averaged_in_table_and_plot():
    result = schuss.compare(X, Y, batch_size=[2, 8], seed=range(3), **OPTIONS)
    options = OPTIONS | {"batch_size": 2, "monitor": "full"}
    losses = np.array([schuss.train(X, Y, seed=seed, **options).history["loss"] for seed in range(3)])
    assert len(result.table["loss"]) == 6
    assert result.seed_table["batch_size"].tolist() == [2, 8]
    assert result.seed_table["loss"][0] == pytest.approx(losses[:, -1].mean())
    assert result.seed_table["loss_std"][0] == pytest.approx(losses[:, -1].std(ddof=1))
    assert "loss_std" in str(result)

    figure = result.plot("loss")
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["sgd, batch 2", "sgd, batch 8"]
    ax = figure.axes[0]
    index = [line.get_marker() for line in ax.lines].index("o")
    assert ax.lines[index].get_ydata()[1:] == pytest.approx(losses.mean(axis=0))
    x, y = ax.collections[index].get_paths()[0].vertices.T
    assert np.unique(y[x == 4]) == pytest.approx([losses[:, 3].min(), losses[:, 3].max()])


def test_run_that_stops_early_keeps_its_last_value_in_mean():
    options = {"batch_size": 1, "validation": 0.3, "patience": 2, "epochs": 50, "learning_rate": 0.1}
    result = schuss.compare(X, Y, seed=range(4), **options)
    assert len(set(result.table["epochs"])) > 1
    line = result.plot("loss").axes[0].lines[0]
    assert line.get_xdata()[-1] == result.table["epochs"].max()
    assert line.get_ydata()[-1] == pytest.approx(np.mean([run.history["loss"][-1] for run in result.runs]))


@pytest.mark.parametrize(("tail_epochs", "expected_count"), [(None, 2), (4, 4), (99, 10)])
def test_tail_loss_is_mean_of_last_epochs(tail_epochs, expected_count):
    result = schuss.compare(X, Y, optimizer="sgd", tail_epochs=tail_epochs, **OPTIONS)
    losses = schuss.train(X, Y, monitor="full", **OPTIONS).history["loss"]
    assert result.table["tail_loss"][0] == pytest.approx(losses[-expected_count:].mean())


def test_grid_has_color_for_one_option_and_dashes_for_other():
    result = schuss.compare(X, Y, learning_rate=[0.05, 0.01], batch_size=[2, 8, "all"], epochs=2)
    handles = result.plot("loss").legends[0].legend_handles
    colors = [to_hex(handle.get_color()) for handle in handles]
    assert colors[:3] == colors[3:]
    assert len(set(colors)) == 3
    assert [handle.get_linestyle() for handle in handles] == ["-"] * 3 + ["--"] * 3


def test_run_that_diverges_in_first_epoch_is_marked():
    result = schuss.compare(X, Y, learning_rate=[0.01, 500, 5000], batch_size=1, epochs=5)
    assert result.table["epochs"].tolist() == [5, 0, 0]
    crosses = get_crosses(result.plot("loss").axes[0])
    assert [cross.get_xdata()[0] for cross in crosses] == [1, 1]
    assert len({cross.get_ydata()[0] for cross in crosses}) == 2
    ax = result.plot("loss", "learning_rate").axes[0]
    assert [cross.get_xdata()[0] for cross in get_crosses(ax)] == [500, 5000]
    assert ax.get_xlim()[1] > 5000


def test_plot_survives_when_every_run_diverges():
    result = schuss.compare(X, Y, learning_rate=[50, 500], batch_size=1, seed=[0, 1], epochs=5)
    assert result.seed_table["diverged"].tolist() == [2, 2]
    for x in ("epochs", "learning_rate"):
        figure = result.plot("loss", x)
        figure.draw_without_rendering()
        assert len(get_crosses(figure.axes[0])) == 2


@pytest.mark.parametrize("labels", [Y > 1, np.digitize(Y, [-1, 1])])
def test_validation_accuracy_matches_evaluate(labels):
    options = OPTIONS | {"loss": "log_loss", "class_weight": "balanced", "validation": (X[40:], labels[40:])}
    result = schuss.compare(X[:40], labels[:40], batch_size=[16, 2, 4], **options)
    models = [schuss.train(X[:40], labels[:40], batch_size=size, **options) for size in (2, 4, 16)]
    x, y = result.plot("validation_accuracy", "batch_size").axes[0].lines[0].get_data()
    assert x.tolist() == [2, 4, 16]
    assert y == pytest.approx([model.evaluate(X[40:], labels[40:])["accuracy"] for model in models])


def test_command_plots_against_option(command, houses, tmp_path):
    flags = "--target price --batch-size 4,all --seed 0,1 --epochs 4 --tail-epochs 3 --show tail_loss"
    result = command("compare", houses, *flags.split(), "--against", "batch-size", "-o", "plot.svg")
    assert "over the last 3 epochs" in result.stdout
    assert "Mean and range of 2 seeds" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
