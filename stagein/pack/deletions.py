"""Which files of OUT's version the next one drops, and whether the two have any path in common."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from stagein.archive.tar import TarStream
from stagein.errors import DataError
from stagein.model import Item, Untar
from stagein.pack.manifest import PackManifest, tarred_folder
from stagein.pack.store import Store
from stagein.pack.tree import TreeEntry
from stagein.spool import Keys, Spool, sorted_spool
from stagein.transfer.untar_rules import place

MOST_READ_BYTES = 1 << 30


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
    unnamed, is_exact, budget = 0, True, MOST_READ_BYTES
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
                paths.extend(_members(item, item.sink, store))
            except (DataError, ValueError):
                is_exact = False
        else:
            is_exact = False
    named = Spool(path for path, _ in groupby(sorted_spool(paths)))
    present = Keys(node.path for node in entries if node.kind != "folder") if named else Keys()
    dropped = Spool(path for path in named if path not in present)
    shares = len(dropped) < len(named) or len(going) < len(previous.items)
    shares |= not is_exact and bool(is_there)
    return Deletions(dropped, len(dropped) + unnamed, is_exact, shares)


def _members(item: Item, sink: Untar, store: Store) -> Iterator[str]:
    chunks = chain.from_iterable(store.chunks(part.name) for part in item.objects)
    for member in TarStream(chunks, item.path):
        if member.kind != "folder":
            yield place(sink.extract_to, member.name)
