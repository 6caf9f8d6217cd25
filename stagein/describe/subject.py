"""What SOURCE gives to describe: the files of a folder, or those that a list or a pattern names."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from stagein.errors import SourceError, UsageError, bullets
from stagein.manifest_kinds import traits_of
from stagein.manifests import lists
from stagein.manifests.folder import changed_meanwhile, is_unchanged, read_folder, require_unchanged
from stagein.manifests.found import read_head
from stagein.manifests.locate import load, names_a_pattern
from stagein.model import Digests, Item, Manifest
from stagein.paths import printable
from stagein.sources import ReadPolicy, join_url, open_source, redact, split_url
from stagein.sources.listed import ListedName
from stagein.sources.urls import WEB, protocol_of
from stagein.spool import Spool, batched

# Given the folder of the data, tells which of its paths are to be described.
WantedIn = Callable[[str], Callable[[str], bool]]


class Subject(NamedTuple):
    host: str
    data_url: str  # the folder in which each file lies under its path
    items: Sequence[Item]  # with their sizes and tags
    require_unchanged: Callable[[], None]


def subject_at(
    url: str, policy: ReadPolicy, exclude: Sequence[str], wanted_in: WantedIn
) -> Subject:
    if protocol_of(url) in WEB or names_a_pattern(url, policy):
        return _of_list(url, policy, wanted_in)
    folder = read_folder(url, policy, exclude=exclude)
    if _is_a_list(url, folder, policy):
        return _of_list(url, policy, wanted_in)
    [data_url] = folder.data_urls
    is_wanted = wanted_in(data_url)
    items = Spool(item for item in folder.items if is_wanted(item.objects[0].name))
    unchanged = partial(require_unchanged, url, policy, folder, is_wanted)
    return Subject(folder.host, data_url, items, unchanged)


def _is_a_list(url: str, folder: Manifest, policy: ReadPolicy) -> bool:
    """Whether `url` names one file, which is a checksum list or a URL list."""
    stored = folder.listing[0]
    if folder.listing[1:] or split_url(url)[1] != stored.name:
        return False
    with closing(open_source(folder.data_urls, policy)) as source:
        return lists.kind_of(read_head(source, stored, lists.HEAD_BYTES), stored.name) is not None


def _of_list(url: str, policy: ReadPolicy, wanted_in: WantedIn) -> Subject:
    listed = load(url, policy)
    if not traits_of(listed.kind).is_list:
        raise UsageError(f"{redact(url)} has a manifest already. Stage it with `stagein sync`.")
    data_url = _common_folder(listed)
    is_wanted = wanted_in(data_url)
    stated = Spool((i.path, i.objects[0].digests) for i in listed.items if is_wanted(i.path))
    items = _as_found(stated, data_url, policy)

    def unchanged() -> None:
        pairs = zip(items, _as_found(stated, data_url, policy), strict=True)
        if changed := [
            old.path for old, new in pairs if not is_unchanged(*old.objects, *new.objects)
        ]:
            raise changed_meanwhile(url, map(printable, changed))

    return Subject(listed.host, data_url, items, unchanged)


def _as_found(
    stated: Iterable[tuple[str, Digests]], data_url: str, policy: ReadPolicy
) -> Sequence[Item]:
    items, missing = Spool[Item](), Spool[str]()
    with closing(open_source([data_url], policy)) as source:
        for batch in batched(stated):
            found = source.stat([path for path, _ in batch])
            for path, digests in batch:
                if stored := found.get(path):
                    items.append(Item(path, (replace(stored, digests=digests or stored.digests),)))
                else:
                    missing.append(printable(path))
    if missing:
        raise SourceError(
            f"These cannot be found at {source.url}. Upload them, or leave them out with "
            f"--exclude:{bullets(missing)}"
        )
    return items


def _common_folder(listed: Manifest) -> str:
    """A transfer manifest has no URLs, only paths under the folder that --from names."""
    first_in: dict[str | None, str] = {}
    for item in listed.items:
        name = item.objects[0].name
        url = name.urls[0] if isinstance(name, ListedName) else join_url(listed.data_urls[0], name)
        first_in.setdefault(_folder_above(url, item.path), redact(url))
    if (folder := next(iter(first_in))) and len(first_in) == 1:
        return folder
    raise UsageError(
        "A manifest names its files by their paths under one folder, and this list has other "
        "paths, several folders, or a signature for each URL. Give it `checksum=` lines instead, "
        "or describe a staged copy:" + bullets(first_in.values())
    )


def _folder_above(url: str, path: str) -> str | None:
    """The folder in which `path` leads to `url`."""
    for wanted in reversed(path.split("/")):
        url, name = split_url(url)
        if name != wanted:
            return None
    return url
