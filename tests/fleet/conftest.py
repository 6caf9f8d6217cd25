from urllib.parse import urlsplit

import pytest

from tests.support.browser import browser_page


@pytest.fixture
def page():
    def only_loopback(route):
        address = urlsplit(route.request.url)
        is_local = address.scheme == "file" or address.hostname == "127.0.0.1"
        route.continue_() if is_local else route.abort()

    with browser_page(1360, 860) as page:
        page.set_default_timeout(120_000)
        page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", only_loopback)
        yield page
