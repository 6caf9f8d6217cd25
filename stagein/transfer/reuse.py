"""Parts of an item that lie on this disk already. They pass the same hashes as fetched ones."""

import fcntl
import os
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from stagein.destination.durable import opened
from stagein.model import Item

_FICLONERANGE = 0x4020940D
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class LocalCopy(NamedTuple):
    file: str
    offset: int = 0


def offsets_of(item: Item) -> list[int]:
    """Where each part begins in the item's stream."""
    return [0, *accumulate(part.size or 0 for part in item.objects[:-1])]


def copies_in(file: str, item: Item) -> dict[int, LocalCopy]:
    """The parts of `item`, in a file that holds all of it."""
    return {part: LocalCopy(file, offset) for part, offset in enumerate(offsets_of(item))}


class LocalParts:
    def __init__(self, copies: Mapping[int, LocalCopy]) -> None:
        self._copies = dict(copies)
        self.cloned: set[int] = set()  # they are in the new file, and need no write

    def __bool__(self) -> bool:
        return bool(self._copies)

    def clone_into(self, file: str, descriptor: int, item: Item) -> None:
        """Shares the parts' blocks with the new file, where the file system has reflinks."""
        offsets = offsets_of(item)
        for part, copy in list(self._copies.items()):
            if part not in self.cloned and (size := item.objects[part].size):
                with suppress(OSError), opened(copy.file, _READ) as old:
                    span = struct.pack("qQQQ", old, copy.offset, size, offsets[part])
                    fcntl.ioctl(descriptor, _FICLONERANGE, span)
                    self._copies[part] = LocalCopy(file, offsets[part])  # prove what lies there
                    self.cloned.add(part)

    def read_into(self, part: int, offset: int, buffer: memoryview) -> bool:
        """False if the bytes must be fetched, as when the old file has gone meanwhile."""
        if copy := self._copies.get(part):
            with suppress(OSError), opened(copy.file, _READ) as old:
                return os.preadv(old, [buffer], copy.offset + offset) == len(buffer)
        return False

    def drop(self, parts: Iterable[int]) -> bool:
        """Stops using these parts. Returns whether any was in use."""
        dropped = self._copies.keys() & set(parts)
        for part in dropped:
            del self._copies[part]
        self.cloned -= dropped
        return bool(dropped)
