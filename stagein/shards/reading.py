"""Reading files that are already on this node, in flat memory."""

import mmap
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from stagein.hashing import new_hasher
from stagein.model import Chunks

Buffer = bytes | mmap.mmap
# How far a scan goes through a mapping before it lets go of the pages behind it.
WINDOW_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 20


@contextmanager
def mapped(file: IO[bytes]) -> Iterator[Buffer]:
    if not os.fstat(file.fileno()).st_size:
        yield b""
        return
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        yield mapping
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # their views would keep the mapping open
        raise
    finally:
        with suppress(BufferError):  # then it closes with its last view
            mapping.close()


def release(buffer: Buffer) -> None:
    """Stop the pages read so far from counting as this process's memory. They stay cached."""
    if isinstance(buffer, mmap.mmap):
        buffer.madvise(mmap.MADV_DONTNEED)


def chunks_of(location: Path) -> Chunks:
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    with location.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            yield buffer[:count]


def digests_of(chunks: Chunks, algorithms: Iterable[str]) -> dict[str, str]:
    hashers = {algorithm: new_hasher(algorithm) for algorithm in algorithms}
    for chunk in chunks if hashers else ():
        for hasher in hashers.values():
            hasher.update(chunk)
    return {algorithm: hasher.hexdigest() for algorithm, hasher in hashers.items()}
