"""A model's report holds the right numbers, and the user's text stays text."""

import base64
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from model_data import COUNTS, VALUES, X
from policy_data import FAMILIES, NEW_POLICIES, POLICIES, train_model

import schuss
from schuss.model.explanation.groups import build_term_groups
from schuss.model.report.comparisons import build_column_decoder, build_feature_map, compare_rows
from schuss.model.report.grouped_sums import MAX_EXACT_KEYS, NO_SUMS

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")

SCRIPT_NAME = "<script>document.title='ran'</script>"
IMAGE_NAME = '"><img src=missing.png onerror="document.title=`ran`">'
SVG_NAME = r"</svg>$\frac{$ {0} 東京"
INERT_TAGS = {"html", "meta", "link", "title", "style", "nav", "a", "section", "h1", "h2", "h3", "p", "div", "footer"}
INERT_TAGS |= {"dl", "dt", "dd", "table", "thead", "tbody", "tr", "th", "td", "img", "details", "summary"}


class ParsedPage(HTMLParser):
    """The elements and the text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.texts = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def get_attributes(self, tag, name):
        return [attributes[name] for element, attributes in self.elements if element == tag]


def compare_policies(model, rows):
    predictor = model._state.predictor
    decoders = list(filter(None, map(build_column_decoder, build_term_groups(model.encoder))))
    map_features = build_feature_map(decoders, model.encoder.feature_count)
    batches = predictor.score_rows(rows, {}, labeled=True, map_features=map_features)
    _, comparisons, _ = compare_rows(model.encoder, model.fit, decoders, ((b.block, scores) for b, scores in batches))
    return {comparison.name: comparison for comparison in comparisons}


@pytest.fixture(scope="module")
def hostile_report(tmp_path_factory):
    table = {SCRIPT_NAME: X[:, 0], IMAGE_NAME: np.where(X[:, 1] > 0, SCRIPT_NAME, SVG_NAME)}
    table[SVG_NAME] = np.where(VALUES > 0, SCRIPT_NAME, "!")
    path = tmp_path_factory.mktemp("report") / "report.html"
    model = schuss.train(table, SVG_NAME, categorical=[IMAGE_NAME])
    model.save_report(path, table, label=IMAGE_NAME)
    return path


def test_hostile_names_add_no_element_or_url(hostile_report):
    page = ParsedPage(hostile_report)
    assert {tag for tag, _ in page.elements} <= INERT_TAGS
    assert SCRIPT_NAME in page.texts
    for _, attributes in page.elements:
        assert not any(name.startswith("on") for name in attributes)
        assert attributes.get("src", attributes.get("href", "#")).startswith(("data:", "#"))
    for source in page.get_attributes("img", "src"):
        image = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
        assert not {node.tag.rpartition("}")[2] for node in image.iter()} & {"script", "img", "foreignObject"}


@pytest.mark.skipif(shutil.which("chromium") is None, reason="Chromium is not installed")
def test_browser_runs_no_script_of_hostile_name(hostile_report, tmp_path):
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}"]
    result = subprocess.run(["chromium", *flags, "--dump-dom", hostile_report.as_uri()], capture_output=True, text=True)
    assert "<title>Model of &lt;/svg&gt;" in result.stdout
    assert "<script" not in result.stdout


@pytest.mark.parametrize("family", FAMILIES)
def test_actual_against_expected_matches_group_by(family):
    model = train_model(family, "claims")
    rows = NEW_POLICIES.assign(expected=model.predict(NEW_POLICIES))
    comparisons = compare_policies(model, rows)
    keys_by_column = {
        "region": rows["region"].replace("unseen", "(unseen)"),
        "garaged": rows["garaged"].astype(str).str.lower(),
    }
    for name, keys in keys_by_column.items():
        totals = rows.groupby(keys)[["exposure", "claims", "expected"]].sum().loc[comparisons[name].labels]
        weight, actual, expected, _ = comparisons[name].means
        np.testing.assert_allclose(np.c_[weight, weight * actual, weight * expected], totals)
    income = comparisons["income"]
    assert income.labels[-1] == "(missing)"
    assert income.means.weight[-1] == pytest.approx(rows["exposure"][rows["income"].isna()].sum())
    assert income.means.weight @ income.means.actual == pytest.approx(rows["claims"].sum())


def test_sums_of_sorted_batches_stay_bounded_and_even():
    keys = np.r_[np.zeros(20_000), np.sort(np.random.default_rng(0).lognormal(size=30_000))]
    sums = NO_SUMS
    for batch in np.array_split(keys, 20):
        sums = sums.add_rows(batch, np.stack([np.ones_like(batch), batch, batch, batch]), is_numeric=True)
        assert len(sums.keys) <= MAX_EXACT_KEYS
    groups = sums.merge_adjacent(10)
    np.testing.assert_allclose(groups.sums.sum(axis=1)[:2], [len(keys), keys.sum()])
    np.testing.assert_allclose(groups.keys, groups.compute_means().actual)
    assert groups.sums[0, 1:].max() < 1.2 * np.median(groups.sums[0, 1:])
    assert groups.keys[0] < 0.05


def test_report_command_reads_piped_rows(command, tmp_path):
    model = schuss.train(POLICIES, "claims", features=["region"], exposure="exposure", validation=0.2)
    model.save(tmp_path / "model")
    result = command("report", "model", "-", "--label", "test", "-o", "r.html", stdin=NEW_POLICIES.to_csv(index=False))
    assert result.returncode == 0, result.stderr
    page = ParsedPage(tmp_path / "r.html")
    for metrics, label in (model.validation_metrics, "validation"), (model.evaluate(NEW_POLICIES), "test"):
        texts = page.texts[page.texts.index(f"On {metrics['rows']} {label} rows") :]
        cells = texts[texts.index("deviance") + 1 :][:2]
        assert cells == [f"{metrics['deviance']:.4g}", f"{metrics['null_deviance']:.4g}"]
    assert "Unseen levels were given the mean coefficient: 1 in 'region'." in page.texts
    descriptions = page.get_attributes("img", "alt")
    assert descriptions[:3] == ["Calibration", "Lift", "Cumulative gains"]
    assert descriptions[-1] == "Actual against expected by region"


def test_report_without_rows_says_what_it_lacks(command, tmp_path):
    schuss.train(X[:, :1], VALUES).save(tmp_path / "model")
    assert command("report", "model", "-o", "r.html").returncode == 0
    assert any("no metrics on held-out rows" in text for text in ParsedPage(tmp_path / "r.html").texts)
    assert "Use .html" in command("report", "model", "-o", "r.pdf").stderr


def test_train_command_labels_training_rows(command, houses, tmp_path):
    assert command("train", houses, "--target", "price", "--features", "area", "--report", "r.html").returncode == 0
    texts = ParsedPage(tmp_path / "r.html").texts
    assert "On 500 training rows" in texts
    assert any("overstate the accuracy" in text for text in texts)


def test_plot_of_one_epoch_compares_loss_with_null_model():
    model = schuss.train(X, VALUES)
    assert len(model.history["epoch"]) == 1
    widths = [bar.get_width() for bar in model.plot().axes[0].patches]
    assert widths == pytest.approx([VALUES.std(), model.evaluate(X, VALUES)["rmse"]])


def test_plot_of_counts_shows_group_means():
    model = schuss.train(X, COUNTS, loss="poisson")
    ax = model.plot(X, COUNTS, label="test").axes[2]
    assert ax.get_title() == "Calibration on 300 test rows"
    rows = pd.DataFrame({"expected": model.predict(X), "actual": COUNTS})
    np.testing.assert_allclose(ax.lines[0].get_xydata(), rows.groupby(pd.qcut(rows["expected"], 10)).mean())


def test_plot_titles_fit_in_figure():
    labels = np.where(VALUES > 0, "a label that is rather long", "another")
    figure = schuss.train(np.tile(X, (5, 1)), np.tile(labels, 5), validation=0.2).plot()
    figure.draw_without_rendering()
    for ax in figure.axes:
        for text in (ax.title, ax.xaxis.label):
            box = text.get_window_extent()
            assert figure.bbox.contains(*box.min)
            assert figure.bbox.contains(*box.max)


def test_report_has_coefficient_intervals_and_wald_tests(tmp_path):
    model = schuss.train(POLICIES, "claims", features=["age", "region"], exposure="exposure", covariance="HC1")
    model.save_report(tmp_path / "r.html")
    texts = ParsedPage(tmp_path / "r.html").texts
    row = pd.DataFrame(model.get_coefficient_table()).set_index("feature").loc["region=south"]
    cells = texts[texts.index("region=south") :][:9]
    assert cells[5:8] == [f"{value:.4g}" for value in row[["exp_coefficient", "exp_lower", "exp_upper"]]]
    assert texts[texts.index("region=north") + 1] == "reference"
    assert list(filter(str.strip, texts[texts.index("Wald test") :]))[4:6] == ["region", "3"]


def test_log_target_is_compared_on_log_scale():
    rows = POLICIES.assign(cost=np.exp(3 * POLICIES["cost"]))
    model = schuss.train(rows, "cost", features=["region"], target_transform="log", alpha=0)
    means = compare_policies(model, rows)["region"].means
    np.testing.assert_allclose(means.actual, means.expected, atol=1e-8)


def test_network_has_report_and_plot_but_no_terms(tmp_path):
    model = schuss.train(POLICIES, "lapsed", features=["age", "region"], model="mlp", epochs=2, hidden_sizes=[4])
    model.save_report(tmp_path / "r.html", NEW_POLICIES)
    page = ParsedPage(tmp_path / "r.html")
    assert page.get_attributes("section", "id") == ["model", "metrics", "calibration", "actual", "columns"]
    assert page.get_attributes("img", "alt")[-1] == "Actual against expected by region"
    assert len(model.plot().axes) == 2
    with pytest.raises(schuss.OptionError, match="does not support explain_predictions"):
        model.explain_predictions(NEW_POLICIES)
