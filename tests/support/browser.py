"""A real Chromium, driven by Playwright."""

from collections.abc import Iterator
from contextlib import contextmanager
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
