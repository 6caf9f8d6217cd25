"""Takes source URLs apart and puts them together. Only HTTP has queries and percent-escapes."""

import os
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from stagein.errors import UsageError
from stagein.sources.redaction import redact

LOCAL = "file"
WEB = ("http", "https")
S3 = ("s3", "s3a")
HUB = "hf"

_PROTOCOL = re.compile(r"([A-Za-z][\w+.-]*)(?:::[\w+.-]+)*://")
_WEB_URL = re.compile(r"([^/]+//[^/?#]*)([^?#]*)(\??[^#]*)")
_HUB_URL = re.compile(
    r"(?P<root>(?i:hf)://(?:(?P<kind>dataset|space|model|kernel|bucket)s/)?"
    r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?)(?P<path>/.*)?",
    re.ASCII,
)


class HubUrl(NamedTuple):
    kind: str
    repo: str
    revision: str | None
    folder: str


class UrlParts(NamedTuple):
    root: str  # up to the host, bucket or repository
    path: str
    suffix: str  # a query, or the rest of an fsspec chain


def protocol_of(url: str) -> str:
    match = _PROTOCOL.match(url)
    return match[1].lower() if match else LOCAL


def absolute_url(url: str) -> str:
    """A local path made absolute; any other URL as it is, if its protocol is known."""
    protocol = protocol_of(url)
    if protocol == LOCAL:
        return os.path.abspath(_local_path(url))
    if protocol not in (*WEB, *S3, HUB):
        import fsspec

        if protocol not in fsspec.available_protocols() and protocol not in fsspec.registry:
            raise UsageError(
                f"{redact(url)}: the protocol {protocol}:// is unknown. "
                "Use a path, s3://, https://, hf:// or another protocol that fsspec knows."
            )
    return url


def split_url(url: str) -> tuple[str, str]:
    """The folder's URL and the last name, which is "" for a root or after a trailing slash."""
    protocol = protocol_of(url)
    if protocol == LOCAL:
        path = _local_path(url)
        folder, name = os.path.split(path)
        return (path, "") if name in (".", "..") else (folder or ".", name)
    root, path, suffix = url_parts(url)
    folder, _, name = path.rpartition("/")
    name = unquote(name, errors="surrogateescape") if protocol in WEB else name
    return root + folder + suffix, name


def join_url(folder_url: str, name: str) -> str:
    """The URL of `name` in a folder. ".." is the parent, and a root is its own parent."""
    protocol = protocol_of(folder_url)
    if protocol == LOCAL:
        return os.path.normpath(os.path.join(_local_path(folder_url), name))
    root, path, suffix = url_parts(folder_url)
    path = path.rstrip("/")
    for step in name.split("/"):
        if step == "..":
            path = path.rpartition("/")[0]
        elif step not in ("", "."):
            path += "/" + (quote_name(step) if protocol in WEB else step)
    return root + path + suffix


def quote_name(name: str) -> str:
    return quote(name, errors="surrogateescape")


def as_prefix(*folders: str) -> str:
    """What the names in these nested folders start with: "" or a path that ends in "/"."""
    steps = "/".join(folders).split("/")
    return "".join(f"{step}/" for step in steps if step not in ("", "."))


def url_parts(url: str) -> UrlParts:
    protocol = protocol_of(url)
    if protocol in WEB and (web := _WEB_URL.match(url)):
        return UrlParts(*web.groups())
    if protocol == HUB:
        hub = _match_hub_url(url)
        return UrlParts(hub["root"], hub["path"] or "", "")
    scheme, _, rest = url.partition("://")
    rest, chain, inner = (rest, "", "") if protocol in S3 else rest.partition("::")
    host, slash, path = rest.partition("/")
    if chain and not slash:  # zip://name::archive has a path but no host
        return UrlParts(f"{scheme}://", f"/{host}", chain + inner)
    return UrlParts(f"{scheme}://{host}", slash + path, chain + inner)


def parse_hub_url(url: str) -> HubUrl:
    match = _match_hub_url(url)
    revision = match["revision"] and unquote(match["revision"])
    return HubUrl(match["kind"] or "model", match["repo"], revision, as_prefix(match["path"] or ""))


def _match_hub_url(url: str) -> re.Match[str]:
    if match := _HUB_URL.fullmatch(url):
        return match
    raise UsageError(
        f"{redact(url)} names no Hub repository. Write hf://OWNER/REPO or "
        "hf://datasets/OWNER/REPO, then @REVISION and /FOLDER if you need them."
    )


def _local_path(url: str) -> str:
    if "\0" in url:
        raise UsageError(f"{redact(url)!r} holds a NUL character, which no path can. Remove it.")
    if not _PROTOCOL.match(url):
        return os.path.expanduser(url)
    path = os.path.expanduser(re.sub("^localhost/", "/", url.partition("://")[2]))
    # Browsers escape a file:// URL and fsspec does not.
    return path if os.path.lexists(path) else unquote(path, errors="surrogateescape")
