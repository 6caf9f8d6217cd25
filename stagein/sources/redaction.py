"""Takes the secrets out of a URL before it is shown or stored.

`redact` is for a URL, whose ends are known. `scrub` has to guess where URLs end, so it is only for
text that another program wrote.
"""

import os
import re
from collections.abc import Iterable

SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_SAS_TOKEN",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "PREFECT_API_AUTH_STRING",
    "PREFECT_API_KEY",
    "PREFECT_SERVER_API_AUTH_STRING",
    "STAGEIN_SHARE_TOKEN",
)
# A shorter value, such as "test", would blank ordinary words.
SHORTEST_SECRET = 8

# Whatever is not a host and port may be a password, even with an unescaped "/" or "@" in it.
_HOST = r"(?:\[[^]]*\]|[^/:@?#]*)(?::\d*)?[/?#]"
_USERINFO = re.compile(rf"(?<=://)(?!{_HOST}|[^/]*::\w+://)[^@]*@(?:[^/?#@]*@)*")
# These hold no password, though they may have a ":" before an "@". A user's name may hold an "@".
_NO_PASSWORD = re.compile(r"(?i)(file|git|github)://|\w+://(arn:|[^:@]*@(?![^/]*@))")
_PROTOCOL = r"(?<![\w+-])([\w+-]*)://"
_NEXT_IN_CHAIN = re.compile(r"::(?=[\w+-]+(?:::[\w+-]+)*://)")
_SECRET_NAME = r"(sig|token|secret|passw|credential|delegation|(api|access|account)_?key)[\w-]*"
_SECRET_QUERY = re.compile(rf"(?is)\?.*?({_SECRET_NAME}|\b(auth|key|pwd))=.*")
# In text a URL ends at a space or at the next URL, unless a query or more of it follows the space.
_QUERY_IN_TEXT = r"\?\S*(?:(?:(?!://).)*[&;][\w.-]+=\S*)?"
_URL_IN_TEXT = re.compile(
    rf"{_PROTOCOL}(?:(?:(?!://)[^?\n])*{_QUERY_IN_TEXT}|(?:(?!{_PROTOCOL})\S)*)"
)


def redact(url: str) -> str:
    """One URL or path without its secrets.

    All else stays as it is, since a receipt stores the result to find its source again.
    """
    # A key's id is often a user's name, and so also a bucket's or a folder's.
    variables = [name for name in SECRET_VARIABLES if not name.endswith("_ID")]
    return _without_values_of(variables, _without_secrets(url))


def scrub(text: str, *urls: str) -> str:
    """Another program's words, without the secrets of `urls` and of any URL that shows in them."""
    for url in sorted(urls, key=len, reverse=True):
        if "://" in url or "?" in url:
            shown = _without_secrets(url)
            text = text.replace(url, shown).replace(repr(url), repr(shown))

    def cleaned(found: re.Match[str]) -> str:
        url = found[0].rstrip(".,:;)'\">")
        return _without_secrets(url) + found[0][len(url) :]

    return _without_values_of(SECRET_VARIABLES, _URL_IN_TEXT.sub(cleaned, text))


def host_label(url: str) -> str:
    """Names a place as a manifest's `host`: no user, query or fragment. Receipts store it."""
    is_verbatim = url.startswith(("/", "file://", "hf://"))
    return redact(url if is_verbatim else _bare(url)).rstrip("/")


def is_mistyped_url(path: str) -> bool:
    """Whether it names no file, and has what may be a secret query."""
    has_query = _SECRET_QUERY.search(path) or re.search(r"(?i)\bhttps?:/.*\?", path)
    return bool(has_query) and not os.path.lexists(path)


def without_login(url: str) -> str:
    return _USERINFO.sub("", url)


def _bare(url: str) -> str:
    # If the "@" lay in the query, the rest of that is now in the host's place.
    return re.sub(r"(?s)([?#]|(?<=://)[^/?#]*&).*", "", without_login(url))


def _without_secrets(url: str) -> str:
    """On the web any user or query may be a token. Elsewhere "#", "?" and "@" are in names."""
    protocol = re.search(_PROTOCOL, url)
    if not protocol:
        return url.partition("?")[0] if is_mistyped_url(url) else url
    before, url = url[: protocol.start()], url[protocol.start() :]
    if protocol[1].lower() in ("http", "https"):
        return before + _bare(url)
    url, *inner = _NEXT_IN_CHAIN.split(url, maxsplit=1)
    url = _SECRET_QUERY.sub("", url if _NO_PASSWORD.match(url) else without_login(url))
    return "::".join([before + url, *map(_without_secrets, inner)])


def _without_values_of(variables: Iterable[str], text: str) -> str:
    for variable in variables:
        if len(secret := os.environ.get(variable, "").strip()) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text
