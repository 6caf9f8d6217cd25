"""URL lists, as `wget -i` and `aria2c -i` read them, and brace patterns."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import NamedTuple
from urllib.parse import unquote

from stagein.errors import ManifestError, SourceError, SourceUnavailable, UsageError
from stagein.manifests import fields, lines, patterns
from stagein.manifests.context import ReadContext
from stagein.model import Digests, Item, Manifest, SourceObject
from stagein.sources import absolute_url, join_url, redact, split_url
from stagein.sources.failures import Unconfirmed
from stagein.sources.listed import LISTED, ListedName
from stagein.sources.urls import HUB, LOCAL, S3, WEB, protocol_of, url_parts

# What a list from elsewhere may name. Other protocols, and chains, can lead to local files.
_REMOTE = (*WEB, *S3, HUB, "gs", "gcs", "az", "abfs", "abfss", "ftp")
_URL = re.compile(r"\s*[A-Za-z][\w+.:-]*://|\s*/")
_OPTION = re.compile(r"(?s)\s*([a-z][a-z0-9-]*)\s*=(.*)")
_OPTIONS = ("out", "dir", "checksum")
_log = logging.getLogger(__name__)


class Download(NamedTuple):
    where: str
    path: str
    urls: tuple[str, ...]  # mirrors
    digests: Digests = ()


@dataclass
class _Line:
    where: str
    urls: list[str]
    options: dict[str, tuple[str, str]] = field(default_factory=dict)  # each value, and its place


def recognises(line: str) -> bool:
    return bool(_URL.match(line))


def read(content: bytes, name: str, context: ReadContext) -> Manifest:
    downloads: list[Download] = []
    for line in _lines(content):
        is_pattern = patterns.is_pattern(line.urls[0]) and not _exists(line, context)
        room = patterns.MAX_EXPANSION - len(downloads)
        downloads += _downloads(line, room if is_pattern else None, context.base_url)
    return as_manifest(downloads, join_url(context.base_url, name), context)


def read_pattern(url: str, context: ReadContext) -> Manifest:
    downloads = _downloads(_Line("the pattern", [url]), patterns.MAX_EXPANSION, list_folder="/")
    return as_manifest(list(downloads), url, context)


def as_manifest(downloads: Sequence[Download], list_url: str, context: ReadContext) -> Manifest:
    by_path: dict[str, Download] = {}
    for download in downloads:
        first = by_path.setdefault(download.path, download)
        if (first.urls, first.digests) != (download.urls, download.digests):
            one, other = (f"{redact(d.urls[0])} ({d.where})" for d in (first, download))
            raise ManifestError(
                f"{one} and {other} are both for the path {download.path!r}. In a URL list, "
                "`out=` or `dir=` on a line below a URL gives it a path of its own"
            )
    fields.require_distinct(by_path)
    items = tuple(
        Item(path, (SourceObject(ListedName.of(path, download.urls), None, download.digests),))
        for path, download in by_path.items()
    )
    created = lines.created_of(items, (redact(each.urls[0]) for each in by_path.values()))
    data_urls = context.mirrors or (LISTED + redact(list_url),)
    return Manifest("urls", context.host, created, items, data_urls)


def permitted(url: str, where: str, list_folder: str) -> str:
    """The URL as it is opened, if the list in `list_folder` may name it."""
    protocol = protocol_of(url)
    is_chain = "::" in url and protocol not in WEB
    if protocol_of(list_folder) != LOCAL and (protocol not in _REMOTE or is_chain):
        raise ManifestError(
            f"{where} names {redact(url)[:200]}, which may be a file of this machine. Only a list "
            f"on this machine may do that; others may name {', '.join(_REMOTE)}"
        )
    try:
        if protocol in WEB:
            from stagein.sources.client import parse_url

            parse_url(url)
        return absolute_url(url)
    except UsageError as error:
        raise ManifestError(f"{where}: {error}") from None


def file_name(url: str, where: str, folder: str = "") -> str:
    """The last name of a URL, as wget and aria2 save it, or its whole path below `folder`."""
    url = redact(url) if "?" in url else url  # or a signature could become a name
    name = split_url(url)[1]
    if not name or "/" in name:
        raise ManifestError(f"{where}: {redact(url)[:200]} does not end in a file's name")
    if not folder:
        return name
    protocol = protocol_of(url)
    root, path, _ = ("", url, "") if protocol == LOCAL else url_parts(url)
    above = path[max(0, len(folder) - len(root)) :].rpartition("/")[0].lstrip("/")
    return posixpath.join(unquote(above) if protocol in WEB else above, name)


def _lines(content: bytes) -> list[_Line]:
    found: list[_Line] = []
    ignored: dict[str, str] = {}
    for where, text in lines.numbered([content]):
        if option := _OPTION.fullmatch(text):
            if not found:
                raise ManifestError(f"{where} is an option, but no URL is above it")
            if option[1] not in _OPTIONS:
                ignored.setdefault(option[1], where)
            elif option[1] in found[-1].options:
                raise ManifestError(
                    f"{where} repeats {option[1]}= for the URL of {found[-1].where}"
                )
            found[-1].options[option[1]] = option[2].strip(), where
            continue
        urls = [url.strip() for url in text.split("\t") if url.strip()]
        # The line is not quoted, since it may hold a secret.
        if not all(map(recognises, urls)) or any(re.search(r"\s\w+://", url) for url in urls):
            raise ManifestError(
                f"{where} is not a URL, URLs with tabs between them, or an option such as out=NAME"
            )
        found.append(_Line(where, urls))
    for name, where in ignored.items():
        _require_no_slip(name, where)
    if ignored:
        options = ", ".join(f"{name}= ({where})" for name, where in ignored.items())
        _log.warning("These options of the URL list have no effect: %s", options)
    return found


def _require_no_slip(option: str, where: str) -> None:
    """Refuses an unknown option if passing over it would drop a hash or misplace a file."""
    if option.replace("-", "") in (*fields.DIGITS, "hash", "digest"):
        raise ManifestError(f"{where} has {option}=. Write a hash as checksum=sha-256=HEX")
    if meant := get_close_matches(option, _OPTIONS, 1, cutoff=0.75):
        raise ManifestError(f"{where} has {option}=, which is no option. Write {meant[0]}=")


def _downloads(line: _Line, room: int | None, list_folder: str) -> Iterator[Download]:
    """`room` is None unless the line is a pattern, which may then give so many URLs."""
    where, options = line.where, line.options
    columns = [[url] if room is None else patterns.expand(url, where, room) for url in line.urls]
    if len(set(map(len, columns))) > 1:
        raise ManifestError(f"{where} has mirrors that expand to different numbers of URLs")
    if columns[0][1:] and (single := options.keys() & {"out", "checksum"}):
        raise ManifestError(
            f"{where} is a pattern for many files, so it cannot have {min(single)}="
        )
    folder = fields.folder(*options["dir"]) if "dir" in options else ""
    digests = _digests(*options["checksum"]) if "checksum" in options else ()
    fixed = "" if room is None else patterns.fixed_folder(line.urls[0])
    for written in zip(*columns, strict=True):
        urls = tuple(permitted(url, where, list_folder) for url in written)
        if "out" in options:
            name = fields.path(*options["out"])
        else:
            name = fields.path(file_name(written[0], where, fixed), where)
        yield Download(where, fields.path(posixpath.join(folder, name), where), urls, digests)


def _digests(written: str, where: str) -> Digests:
    name, _, digest = written.partition("=")
    algorithm = fields.algorithm(name, where)
    digits = fields.DIGITS[algorithm]
    return ((algorithm, fields.digest(digest, f"{where}: the checksum", algorithm, digits)),)


def _exists(line: _Line, context: ReadContext) -> bool:
    """Whether an object is known to have the very name that the line gives."""
    if not (context.open_source and all(map(patterns.could_be_a_name, line.urls))):
        return False
    urls = [permitted(url, line.where, context.base_url) for url in line.urls]
    try:
        return bool(context.open_source((LISTED,)).stat([ListedName.of(line.where, urls)]))
    except Unconfirmed:  # one mirror is out of reach, and the others lack it
        return False
    except SourceUnavailable:
        raise
    except SourceError:  # many servers deny what is not there
        return False
