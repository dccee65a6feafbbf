"""Figures hold the right numbers, are legible, and show the user's names literally."""

import runpy
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix

import schuss
from schuss.plots.figures import render_figure

RNG = np.random.default_rng(0)
X = RNG.normal(size=(80, 2))
Y = X @ [1, -3] + RNG.normal(size=80)
NAME = r"$\frac{a$ <b>"
TARGET = "$y_$ & </svg>"


def get_svg_texts(figure):
    return {
        "".join(node.itertext()) for node in ElementTree.fromstring(render_figure(figure, "svg")).findall(".//{*}text")
    }


def test_twelve_runs_have_distinct_markers_and_legend_overlaps_no_panel():
    figure = schuss.compare(
        X[:, :1], Y, batch_size=[1, 4, 16, "all"], learning_rate=[0.1, 0.01, 0.001], epochs=9
    ).plot()
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert len({line.get_marker() for line in legend.legend_handles}) == 12
    box = legend.get_window_extent()
    assert figure.bbox.contains(*box.min)
    assert figure.bbox.contains(*box.max)
    assert len(figure.axes) == 4
    for ax in figure.axes:
        assert ax.get_xlabel()
        assert ax.get_ylabel()
        assert not box.overlaps(ax.get_tightbbox())


def test_plot_draws_in_given_axes():
    result = schuss.compare(X, Y, optimizer="sgd", batch_size=8, epochs=4)
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert result.plot("gradient_norm", ["updates", "rows_read"], ax=[left, right]) is figure
    assert left.lines[0].get_xdata().tolist() == [0, 10, 20, 30, 40]
    assert right.lines[0].get_ydata().tolist() == result.runs[0].history["gradient_norm"].tolist()
    with pytest.raises(schuss.OptionError, match="exactly two parameters"):
        result.plot("path")
    with pytest.raises(schuss.OptionError, match="3 Matplotlib axes"):
        schuss.train(X, Y).plot(ax=left)


def test_contours_are_level_sets_of_loss():
    ax = schuss.compare(X[:, :1], Y, optimizer="gd", standardize=False, epochs=9).plot("path").axes[0]
    (contours,) = ax.collections
    for level, line in zip(contours.levels, contours.get_paths(), strict=True):
        slopes, intercepts = line.vertices.T
        assert np.square(X[:, :1] * slopes + intercepts - Y[:, None]).mean(axis=0) == pytest.approx(level, rel=1e-4)


def test_names_are_rendered_literally():
    table = {NAME: X[:, 0], TARGET: Y}
    assert f"coefficient of {NAME}" in get_svg_texts(schuss.compare(table, TARGET, epochs=2).plot("path"))
    assert f"w[{NAME}]" in get_svg_texts(schuss.trace(table | {"z": X[:, 1]}, TARGET).plot())
    assert {NAME, f"actual {TARGET}"} <= get_svg_texts(schuss.train(table, TARGET).plot())
    assert {"$a$", "_b$^$"} <= get_svg_texts(schuss.train(X, np.where(Y > 0, "$a$", "_b$^$")).plot())


def test_regression_plot_shows_training_rows(tmp_path):
    rows = X.copy()
    model = schuss.train(rows, Y)
    rows[:] = 0
    _, effects, predictions = model.plot().axes
    assert [bar.get_width() for bar in effects.patches] == pytest.approx((model.coef * X.std(axis=0))[::-1])
    assert predictions.lines[0].get_xydata() == pytest.approx(np.c_[Y, model.predict(X)])
    model.save(tmp_path / "model")
    assert len(schuss.load(tmp_path / "model").plot().axes) == 2


def test_classifier_plot_shows_confusion_matrix():
    labels = np.array(["low", "middle", "high"])[np.digitize(Y, [-1, 1])]
    model = schuss.train(X[:50], labels[:50])
    counts = [int(text.get_text()) for text in model.plot(X[50:], labels[50:]).axes[2].texts]
    assert counts == confusion_matrix(labels[50:], model.predict(X[50:])).ravel().tolist()


@pytest.mark.parametrize("piped", [False, True])
def test_train_command_saves_plot(command, houses, tmp_path, piped):
    result = command(
        "train", "-" if piped else houses, "--target", "price", "--plot", "m.svg", stdin=houses.read_text()
    )
    assert "warning" not in result.stderr
    assert "Predictions for 500 training rows" in (tmp_path / "m.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("script", "expected_output"),
    [("two_valleys", "batch 1: 20 of 20 seeds"), ("online", "constant rate  0.0")],
)
def test_tutorial_scripts_run(script, expected_output, houses, tmp_path, capsys):
    runpy.run_path(houses.with_name(f"{script}.py"))["main"](tmp_path / "figure.png")
    assert expected_output in capsys.readouterr().out
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
