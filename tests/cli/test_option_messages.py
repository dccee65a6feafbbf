"""A message names an option by its keyword in Python, and by its flag in a command."""

import argparse
import ast
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import schuss
from schuss.cli.messages import rewrite_options
from schuss.cli.options import add_options, attach_values, parse_options
from schuss.errors import format_option
from schuss.options import OPTIONS


@pytest.mark.parametrize(
    ("arguments", "keyword", "flag"),
    [
        (("date_format",), "`date_format`", "--date-format"),
        (("header", False), "`header=False`", "--no-header"),
        (("header", True), "`header=True`", "--header"),
        (("tol", None), "`tol=None`", "--tol none"),
        (("decimal", "."), "`decimal='.'`", "--decimal '.'"),
        (("alpha", np.float64(0.5)), "`alpha=0.5`", "--alpha 0.5"),
        (("ignore", [np.str_("a"), "b"]), "`ignore=['a', 'b']`", "--ignore a,b"),
    ],
)
def test_option_is_keyword_in_python_and_flag_in_command(arguments, keyword, flag):
    assert format_option(*arguments) == keyword
    assert (
        rewrite_options(f"The model's rows' advice: {keyword}, or 'x'.") == f"The model's rows' advice: {flag}, or 'x'."
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("separator", ";"),
        ("separator", "\t"),
        ("separator", " "),
        ("decimal", ","),
        ("header", False),
        ("keep_default_missing", True),
        ("date_format", "%d %b %Y"),
        ("sheet", "-Q1 'draft'"),
        ("alpha", [0.1, 1.0]),
        ("class_weight", {"a,b": 2, "c": 1}),
        ("missing", ["-200", "-"]),
        ("missing", ["none"]),
        ("missing", ["a,b", ' "c" ', "$HOME `true` \\ é!", "x" * 255]),
        ("ignore", ["two\nlines", "it's\x1b"]),
    ],
)
def test_advice_pasted_into_shell_sets_same_value(name, value):
    advice = rewrite_options(format_option(name, value))
    assert advice.isprintable()
    stdout = subprocess.run(["bash", "-c", f"printf '%s\\0' {advice}"], capture_output=True, check=True).stdout
    parser = argparse.ArgumentParser()
    add_options(parser)
    arguments = parser.parse_args(list(attach_values(stdout.decode().split("\0")[:-1])))
    assert parse_options(arguments) == {name: value}


@pytest.mark.parametrize("message", ["The column 'see `seed=1` here' is empty.", "Run `dask worker` or `pip`."])
def test_quoted_user_text_and_other_code_are_not_rewritten(message):
    assert rewrite_options(message) == message


def test_command_does_not_change_later_python_errors(command, houses):
    assert "--batch-size must be" in command("train", houses, "-t", "price", "--batch-size", "0").stderr
    with pytest.raises(schuss.OptionError, match="`batch_size` must be"):
        schuss.train(houses, "price", batch_size=0)


def test_summary_keeps_column_name_that_looks_like_option(command, tmp_path):
    (tmp_path / "t.csv").write_text("`weight`,y\n1.5,2\n2.5,4.5\n4,9\n")
    summary = command("train", "t.csv", "-t", "y").stdout
    assert "  `weight`  " in summary
    assert "--weight" not in summary


def test_help_lists_every_loss_optimizer_and_schedule(command):
    words = set(re.split(r"[\s,:]+", command("train", "--help").stdout.partition("\nlosses")[2]))
    assert {*schuss.Loss.registry, *schuss.Optimizer.registry, *schuss.Constant.registry} <= words
    assert {"tweedie", "svrg", "cosine"} <= words
    assert "tweedie" not in command("predict", "--help").stdout


def iterate_message_strings(path):
    """Yield the string literals of a module that contain a space and are not docstrings."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        is_string = isinstance(node, ast.Constant) and isinstance(node.value, str)
        if is_string and id(node) not in docstrings and " " in node.value:
            yield node


def is_stop_reason(path, text):
    """Return whether ``text`` starts a public ``stop_reason``, whose keyword the summary formats."""
    return path.name == "convergence.py" and text.startswith("the ") and text.endswith("=")


def test_no_message_hard_codes_flag_or_keyword():
    package = Path(schuss.__file__).parent
    names = [*OPTIONS, "target", "keep", "update"]
    flags = "|".join(name.replace("_", "-") for name in names)
    compound_keywords = "|".join(name for name in names if "_" in name)
    hard_coded = re.compile(rf"--(no-)?({flags})\b|(?<![`\w])(({'|'.join(names)})=|({compound_keywords})\b)")
    # The commands serve only a shell, and the estimators only Python.
    paths = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in ("cli", "estimators")]
    violations = [
        f"{path.relative_to(package)}:{node.lineno}: {node.value}"
        for path in paths
        for node in iterate_message_strings(path)
        if hard_coded.search(node.value) and not is_stop_reason(path, node.value)
    ]
    assert violations == []
