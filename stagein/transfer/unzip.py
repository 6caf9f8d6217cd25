"""A zip's central directory, which lies at its end and so is read by ranges before its stream."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from stagein.archive.codecs import is_zip
from stagein.archive.headers import BLOCK
from stagein.archive.sparse import Read
from stagein.errors import DataError, SourceError
from stagein.model import Item, SourceObject, Untar
from stagein.runtime.threads import io_threads, parallel_map
from stagein.sources import ObjectReader, Source
from stagein.transfer.untar_batches import DISK_BLOCK, whole_blocks

_NAMED_AS_TAR = re.compile(r"\.(tar|tgz|tbz2?|txz|tzst)\b(?!.*\.zip\b)", re.IGNORECASE)


def read_range(
    open_object: Callable[[SourceObject], ObjectReader],
    objects: Sequence[SourceObject],
    start: int,
    length: int,
) -> bytes:
    """A range of the objects, end to end. It is short where they end."""
    found, position = [], 0
    for part in objects:
        first, last = max(start, position), min(start + length, position + (part.size or 0))
        if first < last:
            found.append(bytearray(last - first))
            with closing(open_object(part)) as reader:
                reader.read_into(first - position, memoryview(found[-1]))
        position += part.size or 0
    return b"".join(found)


def ranges_of(source: Source, objects: Sequence[SourceObject]) -> Read:
    """Reads to look ahead. Any version will do, since nothing is written from them."""
    return partial(read_range, source.open, [replace(part, tag=None) for part in objects])


def may_be_zip(item: Item) -> bool:
    """Whether it is worth a look. A tarball is not, since it has no list of its members."""
    return isinstance(item.sink, Untar) and not _NAMED_AS_TAR.search(item.path.rpartition("/")[2])


def zip_sizes(source: Source, items: Sequence[Item]) -> tuple[dict[str, int], dict[str, DataError]]:
    """By path, the disk that the zips among the items will take, and why some cannot be unpacked.

    One that is damaged or out of reach is left out: its fetch tries again, and other copies too.
    """
    zips = list(filter(may_be_zip, items))
    sizes, refusals = dict[str, int](), dict[str, DataError]()
    answers = parallel_map(partial(_unpacked_size, source), zips, io_threads())
    for item, answer in zip(zips, answers, strict=True):
        if isinstance(answer, DataError):
            refusals[item.path] = answer
        elif answer is not None:
            sizes[item.path] = answer
    return sizes, refusals


def _unpacked_size(source: Source, item: Item) -> int | DataError | None:
    from stagein.archive.zip import Unsupported, read_directory

    read = ranges_of(source, item.objects)
    with suppress(DataError, SourceError):
        if is_zip(read(0, BLOCK)):
            try:
                members = read_directory(read, item.size or 0, item.path).members
            except Unsupported as refusal:
                return refusal
            return sum(whole_blocks(info.file_size) or DISK_BLOCK for info in members)
    return None
