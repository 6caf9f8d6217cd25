"""Maps files that are already on this node, in flat memory."""

import mmap
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

Buffer = bytes | mmap.mmap
# How far a scan goes through a mapping before it lets go of the pages behind it.
WINDOW_BYTES = 16 << 20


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
    """Stops the pages read so far from counting as this process's memory. They stay cached."""
    if isinstance(buffer, mmap.mmap):
        buffer.madvise(mmap.MADV_DONTNEED)
