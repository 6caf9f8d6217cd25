"""Loaders' indexes among a manifest's files, read early because other items depend on them."""

from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from stagein.errors import HashMismatch
from stagein.formats.names import folder_of
from stagein.formats.registry import is_index
from stagein.formats.shard import MAX_INDEX_BYTES
from stagein.hashing import Checksums
from stagein.model import Copy, Item, SourceObject
from stagein.runtime.retry import retry
from stagein.runtime.threads import io_threads, parallel_map
from stagein.sources import Source, read_object
from stagein.transfer.digests import mismatch


def indexes_above(items: Iterable[Item], paths: Iterable[str]) -> list[Item]:
    """The items with an index's name in the folder of one of `paths`, or above it."""
    folders = {PurePosixPath(folder) for folder in set(map(folder_of, paths))}
    folders |= {parent for folder in folders for parent in folder.parents}
    return [
        item
        for item in items
        if is_index(item.path) and isinstance(item.sink, Copy)
        if PurePosixPath(item.path).parent in folders
    ]


def read_indexes(source: Source, items: Sequence[Item]) -> dict[str, bytes]:
    """Their proven contents, by path. One that is missing or too large is left out."""
    found = source.stat([part.name for item in items for part in item.objects]) if items else {}

    def is_readable(item: Item) -> bool:
        parts = [found.get(part.name) for part in item.objects]
        return all(parts) and sum(part.size or 0 for part in parts if part) <= MAX_INDEX_BYTES

    def read(item: Item) -> tuple[str, bytes]:
        return item.path, b"".join(_proven(source, part, found[part.name]) for part in item.objects)

    return dict(parallel_map(read, filter(is_readable, items), io_threads()))


def _proven(source: Source, stated: SourceObject, found: SourceObject) -> bytes:
    def read() -> bytes:
        content = bytes(read_object(source, found))
        checksums = Checksums(dict(stated.digests), len(content))
        checksums.update(content)
        for algorithm, digest in stated.digests:
            if (actual := checksums.digests()[algorithm]) != digest:
                raise HashMismatch(
                    f"{mismatch(stated.name, algorithm, digest, actual)} "
                    "Upload it again, or name another copy with --from."
                )
        return content

    return retry(read, [0], lambda error: isinstance(error, HashMismatch))
