"""The manual's examples run, its links resolve, and it covers every public name and option."""

import doctest
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import schuss
from schuss.cli import COMMANDS
from schuss.options import OPTIONS

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_shell_line(line, command):
    """Run a line of a shell block: in this process if possible, which is much faster."""
    if re.search(r"[|<>*$;&]", line):
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        result = subprocess.run(line, shell=True, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    else:
        result = command(*shlex.split(line, comments=True)[1:])
    assert result.returncode == 0, f"{line}\n{result.stderr}"


@for_each_page
def test_examples_run(page, command, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for block in CODE_BLOCK.finditer(text):
        skip_comment, language, code = block.groups()
        line_number = text.count("\n", 0, block.start(3))
        if skip_comment:
            continue
        if language == "python":
            exec(compile("\n" * line_number + code, page, "exec"), namespace)
        elif language == "pycon":
            session = doctest.DocTestParser().get_doctest(code, namespace, page.name, str(page), line_number)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(session, clear_globs=False).failed
            namespace = session.globs
        elif language == "sh":
            for shell_line in re.findall(r"^(?:.*\| *)?schuss .*", code.replace("\\\n", " "), re.MULTILINE):
                run_shell_line(shell_line, command)


@for_each_page
def test_links_resolve(page):
    prose = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    links = [link for link in re.findall(r"\]\(([^)#\s]+)[^)]*\)", prose) if "://" not in link]
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", schuss.__all__)
def test_public_names_have_docstrings(name):
    value = getattr(schuss, name)
    assert value.__doc__
    members = vars(value) if inspect.isclass(value) else {}
    methods = [key for key in members if not key.startswith("_") and inspect.isroutine(members[key])]
    properties = [key for key in members if not key.startswith("_") and isinstance(members[key], property)]
    assert [key for key in methods + properties if not inspect.getdoc(getattr(value, key))] == []


def test_every_option_has_help():
    assert [name for name, field in OPTIONS.items() if not field.metadata["help"].endswith(".")] == []


def test_reference_covers_every_name_option_and_command():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    members = [name for name in vars(schuss.Model) if not name.startswith("_")]
    expected_names = [*OPTIONS, *schuss.__all__, *members]
    assert [name for name in expected_names if not re.search(rf"[`.]{name}[`(]", reference)] == []
    assert [name for name in COMMANDS if f"schuss {name} " not in reference] == []


def test_contributing_examples_add_loss_and_optimizer(tmp_path, houses):
    shutil.copytree(Path(schuss.__file__).parent, tmp_path / "schuss", ignore=shutil.ignore_patterns("__pycache__"))
    blocks = [
        block[3] for block in CODE_BLOCK.finditer((ROOT / "docs" / "contributing.md").read_text(encoding="utf-8"))
    ]
    for code in blocks:
        if path_match := re.match(r"# src/(\S+)", code):
            with (tmp_path / path_match[1]).open("a", encoding="utf-8") as source:
                source.write(code)
    arguments = "train", houses, "--target", "garage", "--loss", "exponential", "--optimizer", "qhm", "--json"
    result = subprocess.run([sys.executable, "-m", "schuss", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert summary["loss"] == "exponential"
    assert summary["objective"] < 0.9  # a model of zeros has 1
