"""HTML pages and Markdown in which other people's text stays text. Any report may use them."""

import html
import re
import time
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

from stagein.paths import printable
from stagein.units import counted, format_duration, format_size

if TYPE_CHECKING:
    from jinja2 import Template

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]~$@]|:(?=//)|(?<=www)\.")


def visible(text: str) -> str:
    """On one line, with escapes for bytes that are not UTF-8 and for control characters."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in printable(text))


def utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def markdown_text(text: str) -> str:
    """For the middle of a line."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", html.escape(visible(text), quote=False))


def markdown_code(text: str) -> str:
    shown = visible(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", shown)), default=0))
    padding = " " if shown[0] in "` " or shown[-1] in "` " else ""
    return f"{fence}{padding}{shown}{padding}{fence}"


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Its cells come from `markdown_text` or `markdown_code`."""

    def cell(text: str) -> str:
        # Renderers disagree on whether a bar after two backslashes ends the cell.
        return text.replace("\\|", "\\\\x7c").replace("|", "\\|")

    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


@cache
def page_template(name: str, package: str = __package__) -> "Template":
    """A template from `package`'s templates/ folder, which may extend "base.html".

    Every value is escaped and made `visible`. Its filters are size, duration, utc, commas and
    counted.
    """
    import jinja2

    loaders = [jinja2.PackageLoader(each) for each in (package, __package__)]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": format_size,
        "duration": format_duration,
        "utc": utc,
        "commas": "{:,}".format,
        "counted": counted,
    }
    return environment.get_template(name)
