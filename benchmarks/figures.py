"""Regenerate docs/figures by running the tutorial's commands: ``python -m benchmarks.figures DATA_DIR [NAME...]``."""

import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

PROJECT_DIRECTORY = Path(__file__).resolve().parent.parent


def find_figure_commands() -> Iterator[tuple[list[str], str]]:
    """Yield the argument list and the output file name of each tutorial command that writes a PNG file."""
    text = (PROJECT_DIRECTORY / "docs" / "tutorial.md").read_text(encoding="utf-8").replace("\\\n", " ")
    for line in re.findall(r"^(?:schuss|python) .*\.png$", text, re.MULTILINE):
        program, *arguments = shlex.split(line)
        module_arguments = ["-m", "schuss"] if program == "schuss" else []
        yield [sys.executable, *module_arguments, *arguments], arguments[-1]


def link_tutorial_inputs(working_directory: Path, data_directory: Path) -> None:
    """Create the ``examples`` and ``data`` links that the tutorial's commands expect in ``working_directory``."""
    (working_directory / "examples").symlink_to(PROJECT_DIRECTORY / "examples")
    (working_directory / "data").symlink_to(data_directory.resolve())


def main(data_directory: str, *figure_names: str) -> None:
    """Regenerate the figures in ``figure_names``, or all figures if it is empty."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(temporary_directory)
        link_tutorial_inputs(working_directory, Path(data_directory))
        for command, figure_name in find_figure_commands():
            if figure_names and figure_name not in figure_names:
                continue
            subprocess.run(command, cwd=working_directory, check=True)
            image = Image.open(working_directory / figure_name).convert("RGB")
            image = image.quantize(256, Image.Quantize.FASTOCTREE)  # reduces the file to a third of its size
            image.save(PROJECT_DIRECTORY / "docs" / "figures" / figure_name, optimize=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
