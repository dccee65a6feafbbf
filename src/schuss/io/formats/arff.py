"""ARFF, the format of Weka and OpenML. It is converted to CSV line by line, which preserves line numbers."""

import csv
import re
from typing import TextIO

from schuss.errors import DataError
from schuss.io.text_file import TextFile

ARFF_START = re.compile(r"(?i)(?:\s*+%.*+)*+\s*+@relation\s")
QUOTED_VALUE = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
ATTRIBUTE = re.compile(rf"(?i)@attribute\s+({QUOTED_VALUE}|[^\s{{]+)\s*(.*)")
FIELD = re.compile(rf"(?:^|,)\s*({QUOTED_VALUE}|[^,]*)")
INTEGER_LEVELS = re.compile(r"""\{(?:[\s'"]*(?:0|-?[1-9]\d{0,14})[\s'"]*[,}])+""")
ESCAPES = {"n": " ", "r": " ", "t": "\t"}  # a row must stay on one line


def convert_arff(file: TextFile, output: TextIO) -> list[str]:
    """Write ``file`` to ``output`` as CSV with a header, and return the nominal attributes with integer levels."""
    attributes: dict[str, str] = {}
    writer = csv.writer(output)
    is_data_section = False
    with file.open() as stream:
        for line_number, line in enumerate(map(str.strip, iter(lambda: file.read_line(stream), "")), 1):
            fields = []
            if not line or line.startswith("%"):
                pass
            elif is_data_section and line.startswith("{"):
                raise DataError(
                    f"Line {line_number} of {file.name} is sparse ARFF, which is not supported. Use LIBSVM."
                )
            elif is_data_section:
                is_quoted = "'" in line or '"' in line
                fields = list(map(_unquote_value, FIELD.findall(line))) if is_quoted else line.split(",")
            elif attribute := ATTRIBUTE.match(line):
                attributes[_unquote_value(attribute[1])] = attribute[2]
            elif line.lower().startswith("@data"):
                is_data_section = True
                fields = list(attributes)
            writer.writerow(fields)
    if not (is_data_section and attributes):
        raise DataError(f"{file.name} starts as ARFF, but has no @attribute lines followed by @data.")
    return [name for name, declaration in attributes.items() if INTEGER_LEVELS.match(declaration)]


def _unquote_value(value: str) -> str:
    """Remove the quotes and backslash escapes of a quoted ``value``."""
    if not re.fullmatch(QUOTED_VALUE, value):
        return value
    return re.sub(r"\\(.)", lambda escape: ESCAPES.get(escape[1], escape[1]), value[1:-1])
