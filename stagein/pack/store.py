"""Where a pack goes: a folder, or anything else that fsspec can write to."""

import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from fsspec.spec import AbstractBufferedFile

from stagein.destination.disk_space import DiskSpace
from stagein.destination.durable import disk_errors, flush_file_system, write_atomically
from stagein.errors import DestinationError
from stagein.model import Chunks
from stagein.paths import printable
from stagein.sources import absolute_url, redact, source_errors, writable_filesystem
from stagein.sources.filesystem import tag_in
from stagein.sources.urls import LOCAL, protocol_of
from stagein.transfer.writer import FileWriter

_UPLOAD_BLOCK_BYTES = 16 << 20
_UPLOAD_BLOCKS = 9_000  # S3 takes 10,000 for one object


class Store:
    """Writes and lists objects. Each has a tag, which changes whenever it is replaced."""

    folder: Path | None = None  # if it is on this machine
    writers = 1  # a file system may be one connection, which threads cannot share

    def __init__(self, url: str) -> None:
        self.url = redact(url)
        self._filesystem, root = writable_filesystem(url)
        self._prefix = f"{root.rstrip('/')}/" if root else ""
        if self._filesystem.async_impl or self.folder:
            self.writers = 6

    def tags(self) -> dict[str, str]:
        """The tag of every object, by name."""
        with self._errors(""):
            found = self._filesystem.find(self._prefix, detail=True)
        start = self._prefix.lstrip("/")
        return {path.lstrip("/").removeprefix(start): _tag(info) for path, info in found.items()}

    def read(self, name: str) -> bytes:
        with self._errors(name):
            return bytes(self._filesystem.cat_file(self._prefix + name))

    def write(self, name: str, size: int, chunks: Chunks) -> str:
        """Writes an object durably, and returns its tag."""
        with self._errors(name):
            self._write(self._prefix + name, size, chunks)
            return _tag(self._filesystem.info(self._prefix + name))

    def publish(self, name: str, content: bytes) -> None:
        """Write an object that may be seen only after all the others."""
        self.write(name, len(content), iter([content]))

    def remove(self, name: str) -> None:
        with self._errors(name), suppress(FileNotFoundError):
            self._filesystem.rm_file(self._prefix + name)

    def _write(self, path: str, size: int, chunks: Chunks) -> None:
        if not self._filesystem.async_impl:  # object stores have no folders
            self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        block_size = max(_UPLOAD_BLOCK_BYTES, size // _UPLOAD_BLOCKS)
        file = self._filesystem.open(path, "wb", block_size=block_size)
        try:
            for chunk in chunks:
                file.write(chunk)
            file.close()
        except BaseException:
            with suppress(Exception):
                if isinstance(file, AbstractBufferedFile):  # closing would complete the upload
                    file.closed = True
                    file.discard()
                else:
                    file.close()
            raise

    def _errors(self, name: str) -> AbstractContextManager[None]:
        return source_errors(f"{self.url.rstrip('/')}/{name}")


class _FolderStore(Store):
    folder: Path

    def __init__(self, url: str) -> None:
        self.folder = Path(url).resolve()
        self._space = DiskSpace(self.folder)
        super().__init__(str(self.folder))

    def publish(self, name: str, content: bytes) -> None:
        with self._errors(name):
            flush_file_system(self.folder)
            write_atomically(self.folder / name, content)

    def remove(self, name: str) -> None:
        super().remove(name)
        with suppress(OSError):  # at the first folder that holds something else
            for parent in Path(name).parents[:-1]:
                (self.folder / parent).rmdir()

    def _write(self, path: str, size: int, chunks: Chunks) -> None:
        parent = os.path.dirname(path)
        if os.path.realpath(parent) != parent:
            raise DestinationError(
                f"{printable(parent)} is a link or lies under one, and could lead back to the "
                "data. Remove the link, or choose another OUT."
            )
        os.makedirs(parent, exist_ok=True)
        Path(path).unlink(missing_ok=True)  # it may be a link to the very file that is read
        with FileWriter(path, self._space, size) as writer:
            offset = 0
            for chunk in chunks:
                writer.write(offset, chunk)
                offset += len(chunk)
            os.fsync(writer.descriptor)

    def _errors(self, name: str) -> AbstractContextManager[None]:
        return disk_errors(self.folder / name)


def open_store(url: str) -> Store:
    url = absolute_url(url)
    return _FolderStore(url) if protocol_of(url) == LOCAL else Store(url)


def _tag(info: dict[str, Any]) -> str:
    return f"{info['size']}:{tag_in(info) or ''}"
