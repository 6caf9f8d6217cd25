"""Lists an S3 prefix, for a source and for `pack`, each of which only has to fetch a page.

A page names the next, so large subfolders are listed side by side.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from stagein.model import SourceObject
from stagein.runtime.threads import parallel_map
from stagein.sources.failures import ERROR_ANSWER, TransientError, waiting
from stagein.sources.ranged import bare_etag
from stagein.spool import Spool, sorted_spool

LISTING_THREADS = 8  # not `io_threads`: each holds a list in memory, and parses under the GIL
# With more subfolders on one page, a request for each would cost more than the threads gain.
MOST_FOLDERS_ON_A_PAGE = 4


class PageQuery(NamedTuple):
    folder: str
    recursive: bool  # or else subfolders are only named
    token: str | None = None  # that the page before gave


class Page(NamedTuple):
    """Its names and folders are relative to the source."""

    objects: Sequence[SourceObject]
    folders: Sequence[str]
    next_token: str | None


PageReader = Callable[[PageQuery], Page | None]
"""Gives the page, or None if listing is not allowed."""


class _Listed(NamedTuple):
    """What one thread found in a folder, and the subfolders that it leaves to others."""

    objects: Sequence[SourceObject]
    folders_left: Sequence[str] = ()


def parse_page(body: bytes, prefix: str) -> Page:
    with suppress(ElementTree.ParseError, KeyError, ValueError):
        root = ElementTree.fromstring(body)
        is_escaped = root.findtext("{*}EncodingType") == "url"

        def name_of(key: str) -> str:
            return (unquote_plus(key) if is_escaped else key).removeprefix(prefix)

        objects = []
        for entry in root.iterfind("{*}Contents"):
            fields = {field.tag.rpartition("}")[2]: field.text or "" for field in entry}
            size, tag = int(fields["Size"]), bare_etag(fields.get("ETag", "")) or None
            objects.append(SourceObject(name_of(fields["Key"]), size, tag=tag))
        folders = [name_of(key.text or "") for key in root.iterfind("{*}CommonPrefixes/{*}Prefix")]
        token = root.findtext("{*}NextContinuationToken")
        is_cut = root.findtext("{*}IsTruncated") == "true"
        if root.tag.endswith("ListBucketResult") and (token or not is_cut):
            return Page(objects, folders, token if is_cut else None)
    cause = "the answer is not an S3 listing, so AWS_ENDPOINT_URL may be wrong"
    raise waiting(ERROR_ANSWER, TransientError(cause))


def list_folder(read: PageReader, folder: str, recursive: bool) -> Sequence[SourceObject] | None:
    """The files in order of their names, or None if listing is not allowed."""
    found, name_of = Spool[SourceObject](), attrgetter("name")
    list_one, folders = partial(_list_or_split, read, recursive), [folder]
    while folders:
        level, folders = folders, []
        with closing(parallel_map(list_one, level, LISTING_THREADS, LISTING_THREADS)) as results:
            for listed in results:
                if listed is None:
                    return None
                # A name that ends in a slash is the marker of a folder.
                found.extend(s for s in listed.objects if s.name and not s.name.endswith("/"))
                folders += listed.folders_left
    # A store may repeat a name on its next page.
    return Spool([*same][-1] for _, same in groupby(sorted_spool(found, name_of), name_of))


def _list_or_split(read: PageReader, recursive: bool, folder: str) -> _Listed | None:
    found, page = Spool[SourceObject](), read(PageQuery(folder, recursive))
    if recursive and page and page.next_token and (top := _top_if_worth_it(read, folder, page)):
        return _Listed(top.objects, top.folders)
    while page:
        found.extend(page.objects)
        if not page.next_token:
            return _Listed(found)
        page = read(PageQuery(folder, recursive, page.next_token))
    return None


def _top_if_worth_it(read: PageReader, folder: str, first: Page) -> Page | None:
    """The folder's own files and subfolders, if they fit one page and the subfolders seem large."""
    splits = (stored.name.removeprefix(folder).partition("/") for stored in first.objects)
    seen = {f"{folder}{child}/" for child, slash, _ in splits if slash}
    if not 0 < len(seen) <= MOST_FOLDERS_ON_A_PAGE:
        return None
    top = read(PageQuery(folder, recursive=False))
    # A store that leaves out a subfolder of the first page cannot be trusted with the others.
    is_whole = top and not top.next_token and seen <= {*top.folders} and folder not in top.folders
    return top if is_whole else None
