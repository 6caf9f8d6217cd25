"""The bytes of a manifest or a list in OUT, which may be too many for memory."""

import hashlib
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO

from stagein.spool import no_scratch

IN_MEMORY_BYTES = 4 << 20
_CHUNK_BYTES = 1 << 20


class SpooledBytes:
    """Two are equal if their bytes are. One thread at a time may read it."""

    def __init__(self, chunks: Iterable[bytes | memoryview]) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        digest, self.size = hashlib.sha256(), 0
        for chunk in chunks:
            digest.update(chunk)
            try:
                self.size += self._file.write(chunk)
                self._file.flush()
            except OSError as error:
                raise no_scratch(error.strerror) from None
        self._digest = digest.digest()

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _CHUNK_BYTES):
            self._file.seek(offset)
            yield self._file.read(_CHUNK_BYTES)

    def rewound(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file

    def __bytes__(self) -> bytes:
        return b"".join(self.chunks())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SpooledBytes) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)
