"""Rewrite the options in a message, which `schuss.errors.format_option` writes as Python keywords, as flags."""

import ast
import re
import shlex

from schuss.cli.options import BOOLEAN_OPTIONS, LIST_OPTIONS, format_flag, split_names
from schuss.options import OPTIONS

# Parameters of the public functions that are not in `OPTIONS`, but have a flag.
PARAMETERS = ("target", "threshold", "folds", "keep", "update", "top", "limit", "samples", "float32", "show", "against")
FLAGS = {name: format_flag(name) for name in (*OPTIONS, *PARAMETERS) if name != "callback"}
FLAGS["batch_sizes"] = "--batch-size"
FLAGS["predict"] = "'schuss predict'"

STRING_LITERAL = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# Messages quote a user's text with `repr`. The first alternative matches such text, so that it is left unchanged.
OPTION_OR_QUOTED_TEXT = re.compile(
    rf"""(?<![\w`)])(?:{STRING_LITERAL})(?!\w)|`(?P<name>\w+)(?:=(?P<value>(?:{STRING_LITERAL}|[^`'"\n])+))?`"""
)


def rewrite_options(message: str, user_text: str = "") -> str:
    """Return ``message`` with each option as the shell arguments that set it, except spans in ``user_text``.

    >>> rewrite_options("Set `separator=';'` or `header=False`.")
    "Set --separator ';' or --no-header."
    """
    return OPTION_OR_QUOTED_TEXT.sub(
        lambda match: match[0] if match[0] in user_text else _rewrite_match(match), message
    )


def _rewrite_match(match: re.Match[str]) -> str:
    """Return the flag for a match of `OPTION_OR_QUOTED_TEXT`, or its text if it is no option."""
    name = match["name"]
    if name not in FLAGS:
        return match[0]
    if match["value"] is None:
        return FLAGS[name]
    try:
        value = ast.literal_eval(match["value"])
    except (ValueError, SyntaxError):  # the repr of an object, such as a schedule
        value = match["value"]
    if isinstance(value, bool) and (name in BOOLEAN_OPTIONS or name == "float32"):
        return FLAGS[name] if value else format_flag(f"no_{name}")
    text = _format_value(name, value)
    separator = "=" if text.startswith("-") else " "
    return f"{FLAGS[name]}{separator}{_quote_for_shell(text)}"


def _format_value(name: str, value: object) -> str:
    """Return the text that `schuss.cli.options.parse_options` parses as ``value``."""
    if value is None:
        return "none"
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list):
        return ",".join(_quote_list_item(str(item)) for item in value)
    if name in LIST_OPTIONS or name == "keep":
        return _quote_list_item(str(value))
    return "tab" if (name, value) == ("separator", "\t") else str(value)


def _quote_list_item(item: str) -> str:
    """Return the text that `split_names` parses as ``item``."""
    is_verbatim = split_names(item) == [item] and item != "none" and not item.startswith('"')
    return item if is_verbatim else '"' + item.replace('"', '""') + '"'


def _quote_for_shell(text: str) -> str:
    """Return ``text`` as one printable shell word."""
    if not text.isprintable():  # ANSI-C quoting, since a message never prints a control character
        data = text.encode(errors="surrogateescape")
        return "$'" + "".join(chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in data) + "'"
    quoted = shlex.quote(text)
    # Unquoted, a final "." or "," would merge with the punctuation of the sentence.
    return f"'{text}'" if quoted.endswith((".", ",", ":")) else quoted
