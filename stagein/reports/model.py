"""What a table or a report says, apart from its form. All text is plain: each form escapes it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stagein.units import format_size

Tone = Literal["good", "warn", "bad", "neutral"]
# A tone makes a badge. In HTML, a "line" and a "faint" text each take a line of their own.
Style = Tone | Literal["plain", "code", "number", "mark", "line", "faint", "bar"]
_BAR_CHARACTERS = 20


class Span(NamedTuple):
    text: str
    style: Style = "plain"
    share: float = 0  # a bar's length, from 0 to 1
    link: str = ""  # a path in the Prefect UI, so only for Markdown. Never other people's text


Cell = str | Span | list[str | Span]


@dataclass(frozen=True)
class Table:
    """Rows of cells. Without headings, it is a list."""

    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""
    lead: Cell = ""
    left_out: int = 0  # how many more rows there are
    as_cards: bool = False  # in HTML, for more columns than a screen may have room for

    def is_numeric(self, column: int) -> bool:
        return any(span.style == "number" for row in self.rows for span in spans(row[column]))


@dataclass(frozen=True)
class Report:
    """A verdict, and the tables that bear it out. A table without rows is not shown."""

    headline: str
    tone: Tone = "neutral"
    subject: str = ""  # follows the headline in a page's title
    paragraphs: Sequence[Cell] = ()
    figures: Mapping[str, str] = field(default_factory=dict)
    facts: Mapping[str, Cell] = field(default_factory=dict)
    tables: Sequence[Table] = ()


def spans(cell: Cell) -> list[Span]:
    """A cell's parts that are not empty."""
    parts = cell if isinstance(cell, list) else [cell]
    return [span for part in parts if (span := Span(part) if isinstance(part, str) else part).text]


def listing(title: str, names: Sequence[str], most: int, lead: Cell = "") -> Table:
    """A list of the first `most` names."""
    return Table((), [[code(name)] for name in names[:most]], title, lead, len(names[most:]))


def code(text: object) -> Span:
    return Span(str(text), "code")


def number(value: int) -> Span:
    return Span(f"{value:,}", "number")


def size(count: int) -> Span:
    return Span(format_size(count), "number")


def bar(value: int, most: int) -> Span:
    share = value / most if most else 0
    return Span("█" * max(bool(value), round(_BAR_CHARACTERS * share)), "bar", share)


def utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
