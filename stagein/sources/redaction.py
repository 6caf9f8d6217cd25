"""Takes secrets out of text that is about to be shown or stored."""

import os
import re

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
_PROTOCOL = r"(?<![\w+-])([\w+-]*)://"
# A URL ends at a space or at the next URL. One with a query may have spaces before it.
_URL = re.compile(rf"{_PROTOCOL}(?:(?:(?!://)[^?\n])*\?(?:(?!::\w+://)\S)*|(?:(?!{_PROTOCOL})\S)*)")
_TO_PUNCTUATION = r".*?(?=[.,:;)'\">]*$)"
_QUERY = re.compile(rf"[?#]{_TO_PUNCTUATION}")
_SECRET_NAME = r"(sig|token|secret|passw|credential|delegation|(api|access|account)_?key)[\w-]*"
_SECRET_QUERY = re.compile(rf"(?i)\?(?=\S*?({_SECRET_NAME}|\b(auth|key|pwd))=){_TO_PUNCTUATION}")
# These hold no password, though they may have a ":" before an "@". A user's name may hold an "@".
_NO_PASSWORD = re.compile(r"(?i)(git|github)://|\w+://(arn:|[^:@]*@(?![^/]*@))")
_LOCATION = re.compile(r"(/|[\w:+-]+://)\S*")


def redact(text: str) -> str:
    """`text` without the values of secret variables, and without the secrets in its URLs.

    All else stays as it is, since a receipt stores the result to find its source again.
    """
    is_location = bool(_LOCATION.fullmatch(text))
    text = _URL.sub(lambda url: _without_secrets(url[0], url[1].lower(), is_location), text)
    for variable in SECRET_VARIABLES:
        secret = os.environ.get(variable, "").strip()
        # A key's id is often a user's name, and so also a bucket's or a folder's.
        if len(secret) >= SHORTEST_SECRET and not (is_location and variable.endswith("_ID")):
            text = text.replace(secret, "***")
    return text


def host_label(url: str) -> str:
    """Names a place as a manifest's `host`: no user, query or fragment. Receipts store it."""
    is_verbatim = url.startswith(("/", "file://", "hf://"))
    bare = re.sub(r"://\S+", lambda rest: _QUERY.sub("", _USERINFO.sub("", rest[0])), url)
    return redact(url if is_verbatim else bare).rstrip("/")


def unsigned(url: str) -> str:
    """The URL without what a new signature changes. It may still hold a secret: only hash it."""
    return _SECRET_QUERY.sub("", _USERINFO.sub("", url))


def _without_secrets(url: str, protocol: str, is_alone: bool) -> str:
    """On the web any user or query may be a token. Elsewhere "#", "?" and "@" are in names."""
    if protocol in ("file", "hf"):
        return url
    if protocol in ("http", "https"):
        url = _USERINFO.sub("", url)
        return re.split("[?#]", url)[0] if is_alone else _QUERY.sub("", url)
    return _SECRET_QUERY.sub("", url if _NO_PASSWORD.match(url) else _USERINFO.sub("", url))
