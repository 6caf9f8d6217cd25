"""Tables and reports as text, Markdown and HTML, in which other people's text stays text."""

import html
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from textwrap import indent
from typing import TYPE_CHECKING

from stagein import __version__
from stagein.paths import printable
from stagein.reports.model import Cell, Report, Span, Table, spans

if TYPE_CHECKING:
    from jinja2 import Template

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]~$@]|:(?=//)|(?<=www)\.")
_MOST_PADDING = 80  # one long path does not widen every row


def text_table(table: Table) -> str:
    """Aligned columns for a terminal, without the title and the lead."""
    lines = ["  ".join(row).rstrip() for row in _aligned(table, _text)]
    return "\n".join(lines + [f"and {table.left_out:,} more"] * bool(table.left_out))


def text_report(report: Report) -> str:
    """For a terminal, where the conclusion comes last and the command was the headline."""
    lines = [text_table(Table((), list(report.figures.items())))] if report.figures else []
    for table in (table for table in report.tables if table.rows):
        lines += [f"{table.title}:", indent(text_table(replace(table, headings=())), "  ")]
    return "\n".join([*lines, *map(_text, report.paragraphs)])


def markdown_table(table: Table) -> str:
    """Padded, so that it also reads well as text."""
    if table.headings:
        head, *rows = _aligned(table, _markdown_in_a_table)
        rule = ["-" * max(3, len(heading)) for heading in head]
        lines = [f"| {' | '.join(row)} |" for row in (head, rule, *rows)]
    else:
        lines = [f"- {' '.join(map(_markdown, row))}" for row in table.rows]
    title = table.title and f"## {_markdown(table.title)}"
    rest = f"And {table.left_out:,} more." if table.left_out else ""
    return "\n\n".join(filter(None, (title, _markdown(table.lead), "\n".join(lines), rest)))


def markdown_report(report: Report) -> str:
    def listed(terms: Mapping[str, Cell], title: str = "") -> str:
        rows = [(f"{name}:", value) for name, value in terms.items()]
        return markdown_table(Table((), rows, title)) if rows else ""

    blocks = [
        f"# {_markdown(report.headline)}",
        *map(_markdown, report.paragraphs),
        listed(report.figures),
        *(markdown_table(table) for table in report.tables if table.rows),
        listed(report.facts, "Details"),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def html_report(report: Report) -> str:
    """One file with no script and no outside asset."""
    return page_template().render(report=report, spans=spans, version=__version__)


@cache
def page_template() -> "Template":
    import jinja2  # slow to import

    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: _visible(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template("base.html")


def markdown_code(text: str) -> str:
    """A code span, in which no name can become a link, an image or a tag."""
    shown = _visible(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    padding = " " if shown[0] in "` " or shown[-1] in "` " else ""
    return f"{fence}{padding}{shown}{padding}{fence}"


def _visible(text: str) -> str:
    """On one line, with escapes for bytes that are not UTF-8 and for control characters."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in printable(text))


def _aligned(table: Table, render: Callable[[Cell], str]) -> Iterator[tuple[str, ...]]:
    rows = [table.headings, *table.rows] if table.headings else table.rows
    columns = []
    for place, column in enumerate(zip(*rows, strict=True)):
        texts = list(map(render, column))
        width = min(_MOST_PADDING, max(map(len, texts)))
        align = str.rjust if table.is_numeric(place) else str.ljust
        columns.append([align(text, width) for text in texts])
    return zip(*columns, strict=True)


def _text(cell: Cell) -> str:
    return " ".join(_visible(span.text) for span in spans(cell))


def _markdown(cell: Cell) -> str:
    return " ".join(map(_markdown_span, spans(cell)))


def _markdown_span(span: Span) -> str:
    if span.style == "code":
        return markdown_code(span.text)
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", html.escape(_visible(span.text), quote=False))
    if span.link:
        return f"[{text}]({span.link})"
    return f"**{text}**" if span.style in ("warn", "bad", "mark") else text


def _markdown_in_a_table(cell: Cell) -> str:
    # Renderers disagree on whether a bar after two backslashes ends the cell.
    return _markdown(cell).replace("\\|", "\\\\x7c").replace("|", "\\|")
