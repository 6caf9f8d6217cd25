"""A real Chromium, driven by Playwright."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Page, sync_playwright

from tests.support.command import find, require


@contextmanager
def browser_page(width: int = 1200, height: int = 900, **options: Any) -> Iterator[Page]:
    """`options` are those of a Playwright context, such as `color_scheme` or `http_credentials`."""
    program = find("chromium-browser") or require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        try:
            yield browser.new_page(viewport={"width": width, "height": height}, **options)
        finally:
            browser.close()


_LAYOUT_FAULTS = """() => [...document.querySelectorAll("td, dd, h1, p")].filter(element => {
    const box = element.getBoundingClientRect(), text = element.innerText.trim();
    const isOffScreen = box.right > document.documentElement.clientWidth;
    return text && (isOffScreen || (text.length > 20 && box.width < 100));
}).map(element => element.innerText)"""


def assert_reads_well(page: Page, file: Path, width: int) -> None:
    """No text of a report is off the screen, or squeezed to a few letters a line."""
    page.set_viewport_size({"width": width, "height": 900})
    page.goto(file.as_uri())
    if folder := os.environ.get("STAGEIN_SCREENSHOTS"):
        page.set_viewport_size({"width": width, "height": 1500})
        page.screenshot(path=Path(folder, f"{file.stem}-{width}.png"))
    assert page.evaluate(_LAYOUT_FAULTS)[:3] == []
