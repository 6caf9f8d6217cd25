"""Which files of OUT's version the next one drops, and whether the two have any path in common."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import NamedTuple

from stagein.archive.tar import TarStream
from stagein.errors import DataError
from stagein.model import Item, Untar
from stagein.packing.manifest import PackManifest, tarred_folder
from stagein.packing.store import Store
from stagein.packing.tree import TreeEntry
from stagein.spool import Keys, Spool, sorted_spool
from stagein.transfer.untar_rules import place

MOST_READ_BYTES = 1 << 30
_SAMPLED_TARBALLS, _SAMPLED_CHUNKS = 32, 4
# Any data set may have these, so they do not show that two folders hold the same one.
_COMMONPLACE = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog)(\.\w+)?|\..*|(sha\d+|md5)sums(\.txt)?"
    r"|(index|manifest|metadata|dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)


class Deletions(NamedTuple):
    paths: Sequence[str]  # those that are known by name
    files: int
    is_exact: bool  # or else `files` is the least that it can be
    shares_a_path: bool


def find_deletions(
    previous: PackManifest,
    planned: PackManifest,
    entries: Sequence[TreeEntry],
    store: Store,
    whole: Mapping[str, str],
) -> Deletions:
    """`whole` has the names of OUT's sound objects.

    A manifest does not list a tarball's members, so the tarballs that go are read, up to a limit.
    """
    if planned.content == previous.content:
        return Deletions([], 0, True, True)
    kept = Keys(item.identity for item in planned.items) if previous.items else Keys()
    going = Spool(item for item in previous.items if item.identity not in kept)
    paths = Spool(item.path for item in going if not isinstance(item.sink, Untar))
    unnamed, unread, budget = 0, list[Item](), MOST_READ_BYTES
    stated = {*previous.cuts, *chain.from_iterable(previous.cuts.values())}  # known without a read
    is_there = {node.path for node in entries if node.path in stated} if going else set()
    for item in going:
        if not isinstance(item.sink, Untar):
            continue
        folder, count = tarred_folder(item), previous.files_in(item)
        if folder and folder not in is_there and count is not None:
            unnamed += count
        elif (item.size or 0) <= budget and all(part.name in whole for part in item.objects):
            budget -= item.size or 0
            try:
                paths.extend(_members(item, store))
            except (DataError, ValueError):
                unread.append(item)
        else:
            unread.append(item)
    named = Spool(path for path, _ in groupby(sorted_spool(paths)))
    present = Keys(node.path for node in entries if node.kind != "folder") if going else Keys()
    dropped = Spool(path for path in named if path not in present)

    def shared() -> Iterator[str]:
        """The paths that both versions have, those that are cheapest to find first."""
        yield from (item.path for item in previous.items if item.identity in kept)
        yield from (path for path in named if path in present)
        yield from is_there if unread else ()
        for item in unread[:_SAMPLED_TARBALLS]:
            if all(part.name in whole for part in item.objects):
                with suppress(DataError, ValueError):
                    yield from (p for p in _members(item, store, _SAMPLED_CHUNKS) if p in present)

    drops_data = unnamed or unread or _has_data(dropped)
    shares = _has_data(shared()) if drops_data else any(shared())
    return Deletions(dropped, len(dropped) + unnamed, not unread, shares)


def _has_data(paths: Iterable[str]) -> bool:
    return any(not _COMMONPLACE.fullmatch(path.rpartition("/")[2]) for path in paths)


def _members(item: Item, store: Store, most_chunks: int | None = None) -> Iterator[str]:
    assert isinstance(item.sink, Untar)
    chunks = chain.from_iterable(store.chunks(part.name) for part in item.objects)
    for member in TarStream(islice(chunks, most_chunks), item.path):
        if member.kind != "folder":
            yield place(item.sink.extract_to, member.name)
