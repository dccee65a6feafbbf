"""Render a result as HTML. All text is escaped, and figures are embedded as images, in which no script can run."""

import base64
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from schuss.errors import escape_control_characters

DOCUMENT_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
{body}
</html>
"""

BASE_STYLE = """
body { font: 16px/1.45 system-ui, sans-serif; color: #1a1a1a; background: white; max-width: 88rem;
  margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.35rem }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd }
th { border-color: #888 }
tbody tr:nth-child(even) { background: #f6f7f9 }
p { color: #444; margin: .5rem 0 }
img { max-width: 100% }
@media (max-width: 50rem) {
  table { font-size: .7rem }
  th, td { padding: .25rem .3rem }
}
"""

PAGE_STYLE = """
section { display: flex; flex-wrap: wrap; align-items: flex-start; gap: 1.5rem; margin-top: 1.5rem }
@media (max-width: 50rem) {
  div::after { content: "A wide table scrolls sideways."; position: sticky; left: 0; font-size: .7rem; color: #666 }
}
"""


class TextColumn(NamedTuple):
    """A formatted column, whose first cell is its heading. Text is aligned left, and numbers right."""

    cells: list[str]
    is_left_aligned: bool


class SvgImage(NamedTuple):
    """A rendered figure, and its alternative text."""

    description: str
    content: bytes


def render_document(title: str, body: str, style: str) -> str:
    """Return a self-contained HTML document. ``body`` is HTML, and ``style`` is CSS that follows `BASE_STYLE`."""
    return DOCUMENT_TEMPLATE.format(title=escape_text(title), style=BASE_STYLE + style, body=body)


def render_page(title: str, columns: Sequence[TextColumn], notes: Sequence[str], images: Sequence[SvgImage]) -> str:
    """Return the document of one table and its figures."""
    image_tags = "\n".join(map(render_image, images))
    return render_document(title, f"{render_table(columns, notes)}\n<section>\n{image_tags}\n</section>", PAGE_STYLE)


def render_image(image: SvgImage) -> str:
    """Return an element that embeds ``image``."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.content).decode()}"
    return f'<img alt="{escape_text(image.description)}" src="{source}">'


def render_fragment(title: str, columns: Sequence[TextColumn], notes: Sequence[str]) -> str:
    """Return the table for a notebook. The classes keep MathJax from reading dollar signs as formulas."""
    heading = f"<p><b>{escape_text(title)}</b></p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{render_table(columns, notes)}</div>'


def escape_text(text: str) -> str:
    """Return ``text`` as printable HTML, for an element or a quoted attribute."""
    return escape(escape_control_characters(text))


def render_table(columns: Sequence[TextColumn], notes: Sequence[str] = ()) -> str:
    """Return a table that scrolls sideways if it is wide, and a paragraph for each of ``notes``."""
    body = "".join(_render_row(columns, index, "td") for index in range(1, len(columns[0].cells)))
    table = f"<table><thead>{_render_row(columns, 0, 'th')}</thead><tbody>\n{body}</tbody></table>"
    paragraphs = "".join(f"<p>{escape_text(note)}</p>\n" for note in notes)
    return f'<div style="overflow-x:auto" tabindex="0">{table}</div>\n{paragraphs}'


def _render_row(columns: Sequence[TextColumn], row_index: int, tag: str) -> str:
    elements = []
    for column in columns:
        alignment = "left" if column.is_left_aligned else "right"
        elements.append(f'<{tag} style="text-align:{alignment}">{escape_text(column.cells[row_index])}</{tag}>')
    return f"<tr>{''.join(elements)}</tr>\n"
