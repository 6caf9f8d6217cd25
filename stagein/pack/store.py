"""Where a pack goes: a folder, or anything else that fsspec can write to."""

import fcntl
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from fsspec.spec import AbstractBufferedFile

from stagein.destination.disk_space import DiskSpace
from stagein.destination.durable import (
    disk_errors,
    flush_file_system,
    opened,
    remove_temporaries,
    write_atomically,
)
from stagein.errors import DestinationError
from stagein.model import PIECE_BYTES, STATE_FOLDER, Chunks
from stagein.paths import printable
from stagein.runtime.threads import parallel_map
from stagein.sources import absolute_url, redact, source_errors, writable_filesystem
from stagein.sources.filesystem import tag_in
from stagein.sources.urls import LOCAL, S3, protocol_of
from stagein.transfer.writer import FileWriter

_UPLOAD_BLOCK_BYTES = 16 << 20
_UPLOAD_BLOCKS = 9_000  # S3 takes 10,000 for one object


class Store:
    """Writes and lists objects. Each has a tag, which changes whenever it is replaced."""

    folder: Path | None = None  # if it is on this machine
    writers = 1  # a file system may be one connection, which threads cannot share

    def __init__(self, url: str) -> None:
        self.url, self._given_url = redact(url), url
        self._filesystem, root = writable_filesystem(url)
        self._prefix = f"{root.rstrip('/')}/" if root else ""
        if self._filesystem.async_impl or self.folder:
            self.writers = 6

    def for_another_thread(self) -> "Store":
        return self if self.writers > 1 else open_store(self._given_url)

    def tags(self) -> dict[str, str]:
        """The tag of every object, by name."""
        with self._errors(""):
            found = self._filesystem.find(self._prefix, detail=True)
        start = self._prefix.lstrip("/")
        return {path.lstrip("/").removeprefix(start): _tag(info) for path, info in found.items()}

    def read(self, name: str) -> bytes | None:
        """None if it is not there."""
        with self._errors(name), suppress(FileNotFoundError):
            return bytes(self._filesystem.cat_file(self._prefix + name))
        return None

    def chunks(self, name: str) -> Chunks:
        with self._errors(name), self._filesystem.open(self._prefix + name, "rb") as file:
            while chunk := file.read(PIECE_BYTES):
                yield chunk

    def write(self, name: str, size: int, chunks: Chunks) -> str:
        """Writes an object durably, and returns its tag."""
        with self._errors(name):
            self._write(self._prefix + name, size, chunks)
        return self.tag(name)

    def tag(self, name: str) -> str:
        """Some file systems spell it otherwise than in a listing."""
        with self._errors(name):
            return _tag(self._filesystem.info(self._prefix + name))

    def publish(self, name: str, content: bytes) -> None:
        """Writes an object whole, whatever is there."""
        self.write(name, len(content), iter([content]))

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Replaces an object in one step if it still holds `old`, and says whether it did.

        Without a conditional write, a rival that writes in the same instant can go unnoticed.
        """
        if self.read(name) != old:
            return False
        # An object store shows an object when it is whole, and a file system as it grows.
        first = name if self._filesystem.async_impl else f"{STATE_FOLDER}/{Path(name).name}.next"
        self.publish(first, new)
        if first != name:
            with self._errors(name):
                self._filesystem.mv(self._prefix + first, self._prefix + name)
        return self.read(name) == new

    def flush(self) -> None:
        """Makes the names of the written objects survive power loss."""

    def abort_uploads(self, sizes: Iterable[tuple[str, int]]) -> None:
        """Drops what a killed run left of these objects, where no listing shows it."""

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


class _S3Store(Store):
    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        path, condition = self._prefix + name, {"IfNoneMatch": "*"}
        if old is not None:
            with self._errors(name), suppress(FileNotFoundError):
                condition = {"IfMatch": self._filesystem.info(path)["ETag"]}
        if self.read(name) != old:
            return False
        with self._errors(name):
            try:
                self._filesystem.pipe_file(path, new, chunksize=len(new), **condition)
            except OSError as error:
                if "ConditionalRequestConflict" in str(error.__cause__):
                    return False
                if self.read(name) == old:  # so the store takes no such condition
                    self._filesystem.pipe_file(path, new)
        return self.read(name) == new

    def abort_uploads(self, sizes: Iterable[tuple[str, int]]) -> None:
        def abort(name: str) -> None:
            bucket, key, _ = self._filesystem.split_path(self._prefix + name)
            with suppress(OSError):  # it takes rights that writing does not
                found = self._filesystem.call_s3(
                    "list_multipart_uploads", Bucket=bucket, Prefix=key
                )
                for upload in found.get("Uploads", ()):
                    if upload["Key"] == key:
                        self._filesystem.abort_mpu(bucket, key, upload["UploadId"])

        names = (name for name, size in sizes if size >= _UPLOAD_BLOCK_BYTES)
        with self._errors(""):
            list(parallel_map(abort, names, self.writers))


class _FolderStore(Store):
    folder: Path

    def __init__(self, url: str) -> None:
        self.folder = Path(url).resolve()
        self._space = DiskSpace(self.folder)
        super().__init__(str(self.folder))

    def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        scratch = self.folder / STATE_FOLDER
        with self._errors(name):
            scratch.mkdir(parents=True, exist_ok=True)
            with opened(scratch) as folder:
                with suppress(OSError):  # some file systems have no locks
                    fcntl.flock(folder, fcntl.LOCK_EX)
                if self.read(name) != old:
                    return False
                remove_temporaries(scratch)
                write_atomically(self.folder / name, new, scratch)
        return True

    def publish(self, name: str, content: bytes) -> None:
        with self._errors(name):
            write_atomically(self.folder / name, content)

    def flush(self) -> None:
        with self._errors(""):
            flush_file_system(self.folder)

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
    protocol = protocol_of(url)
    return (_FolderStore if protocol == LOCAL else _S3Store if protocol in S3 else Store)(url)


def size_in(tag: str) -> int:
    return int(tag.partition(":")[0])


def _tag(info: dict[str, Any]) -> str:
    return f"{info['size']}:{tag_in(info) or ''}"
