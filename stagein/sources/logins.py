"""What identifies a user to a web server: a URL's password, ~/.netrc, and cookies."""

import base64
import logging
import netrc
import os
from functools import cache
from http.client import HTTPResponse
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.parse import SplitResult, unquote_to_bytes
from urllib.request import Request

log = logging.getLogger(__name__)


def basic_credentials(url: SplitResult) -> str | None:
    """The user:password@ of a URL as the value of a header."""
    if url.username is None:
        return None
    return _basic(unquote_to_bytes(f"{url.username}:{url.password or ''}"))


def netrc_logins() -> dict[str, str]:
    """Header values by host. The `default` entry names no host, so it is sent to none."""
    path = os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
    try:
        entries = netrc.netrc(path).hosts
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, netrc.NetrcParseError):  # whose text may quote a password
        _warn_unreadable(path)
        return {}
    return {
        host.lower(): _basic(f"{user}:{password}".encode())
        for host, (user, _, password) in entries.items()
        if host != "default"
    }


@cache
def _warn_unreadable(path: str) -> None:
    log.warning("%s cannot be read as a netrc file, so its logins are not used.", path)


def _basic(pair: bytes) -> str:
    return "Basic " + base64.b64encode(pair).decode()


class Cookies:
    """Keeps cookies in memory, each for the host or the domain that it names."""

    def __init__(self) -> None:
        host_only = DefaultCookiePolicy.DomainStrictNonDomain
        self._jar = CookieJar(DefaultCookiePolicy(strict_domain=True, strict_ns_domain=host_only))
        self._is_empty = True  # most servers set none, and asking the jar has a cost

    def keep(self, url: str, response: HTTPResponse) -> None:
        self._jar.extract_cookies(response, Request(url))
        self._is_empty = False

    def headers_for(self, url: SplitResult) -> dict[str, str]:
        if self._is_empty:
            return {}
        self._jar.add_cookie_header(request := Request(url.geturl()))
        return dict(request.header_items())
