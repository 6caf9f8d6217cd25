"""Where a pack goes: a folder, or anything else that fsspec can write to."""

import fcntl
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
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
    replacing,
)
from stagein.disk_dict import DiskDict
from stagein.errors import DestinationError
from stagein.model import PIECE_BYTES, STATE_FOLDER, Chunks, SourceObject
from stagein.packing import spooled_bytes
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.paths import printable
from stagein.runtime.threads import parallel_map
from stagein.sources import absolute_url, redact, source_errors, writable_filesystem
from stagein.sources.filesystem import tag_in
from stagein.sources.s3_listing import Page, PageQuery, list_folder
from stagein.sources.urls import LOCAL, S3, protocol_of
from stagein.transfer.writer import FileWriter
from stagein.tree import walk

Info = dict[str, Any]
_UPLOAD_BLOCK_BYTES = 16 << 20
_UPLOAD_BLOCKS = 9_000  # S3 takes 10,000 for one object
_UNFINISHED = re.compile(r"\.stagein-[0-9a-f]{16}\.unfinished")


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

    @property
    def local_path(self) -> Path | None:
        """Its folder on this machine, even one behind a chain such as simplecache::file://."""
        chained = re.search("::(?:file|local)://(.*)", self._given_url)
        return Path(chained[1]).resolve() if chained else self.folder

    def for_another_thread(self) -> "Store":
        return self if self.writers > 1 else open_store(self._given_url)

    def tags(self) -> DiskDict[str]:
        """The tag of every object, by name."""
        start = self._prefix.lstrip("/")
        with self._errors(""):
            return DiskDict(
                (p.lstrip("/").removeprefix(start), _tag(i)) for p, i in self._listing()
            )

    def read(self, name: str) -> SpooledBytes | None:
        """None if it is not there. A small one takes one request, so it is of one version."""
        path = self._prefix + name
        with self._errors(name), suppress(FileNotFoundError):
            if self._filesystem.size(path) > spooled_bytes.IN_MEMORY_BYTES:
                return SpooledBytes(self.chunks(name))
            return SpooledBytes([self._filesystem.cat_file(path)])
        return None

    def chunks(self, name: str) -> Chunks:
        with self._errors(name), self._filesystem.open(self._prefix + name, "rb") as file:
            while chunk := file.read(PIECE_BYTES):
                yield chunk

    def write(self, name: str, size: int, chunks: Chunks, is_new: bool = False) -> str:
        """Writes an object durably, and returns its tag. It has its name only once it is whole.

        One that `is_new` replaces nothing, not even what someone writes there meanwhile.
        """
        with self._errors(name):
            if is_new:
                self._create(name, size, chunks)
            else:
                self._write_whole(self._prefix + name, size, chunks)
        return self.tag(name)

    def tag(self, name: str) -> str:
        """Some file systems spell it otherwise than in a listing."""
        with self._errors(name):
            return _tag(self._info(self._prefix + name))

    def present_tags(self) -> Callable[[str], str | None]:
        """Gives an object's tag as a listing spells it, as fresh as this store can tell."""
        return self.tags().get

    def publish(self, name: str, content: SpooledBytes) -> None:
        """Writes an object whole, whatever is there."""
        with self._errors(name):
            self._write(self._prefix + name, content.size, content.chunks())

    def swap(self, name: str, old: SpooledBytes | None, new: SpooledBytes) -> bool:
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

    def _listing(self) -> Iterable[tuple[str, Info]]:
        """Every object's path and facts. fsspec has no listing that is a stream."""
        found: dict[str, Info] = self._filesystem.find(self._prefix, detail=True)
        return found.items()

    def _present_tag(self, name: str) -> str | None:
        with self._errors(name), suppress(FileNotFoundError):
            return _tag(self._info(self._prefix + name))
        return None

    def _info(self, path: str) -> Info:
        info: Info = self._filesystem.info(path)
        return info

    def _create(self, name: str, size: int, chunks: Chunks) -> None:
        def while_free() -> Chunks:
            yield from chunks
            if self._present_tag(name):
                raise self._taken(name)

        self._write_whole(self._prefix + name, size, while_free())

    def _taken(self, name: str) -> DestinationError:
        return DestinationError(
            f"Something else wrote {name} in {self.url} during this pack, so nothing was "
            "published. Run the same command again, which leaves that object alone."
        )

    def _write_whole(self, path: str, size: int, chunks: Chunks) -> None:
        """A file cut short under its real name could not be told from someone else's."""
        if self._filesystem.async_impl:  # an object store shows an object when it is whole
            self._write(path, size, chunks)
            return
        name = f".stagein-{secrets.token_hex(8)}.unfinished"
        unfinished = os.path.join(os.path.dirname(path), name)
        try:
            self._write(unfinished, size, chunks)
            self._rename(unfinished, path)
        except BaseException:
            with suppress(Exception):
                self._filesystem.rm_file(unfinished)
            raise

    def _rename(self, path: str, to: str) -> None:
        self._filesystem.mv(path, to)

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
    _takes_conditions = True  # until it refuses one

    def present_tags(self) -> Callable[[str], str | None]:
        return self._present_tag

    def swap(self, name: str, old: SpooledBytes | None, new: SpooledBytes) -> bool:
        path, condition = self._prefix + name, {"IfNoneMatch": "*"}
        if old is not None:
            with self._errors(name), suppress(FileNotFoundError):
                condition = {"IfMatch": self._filesystem.info(path)["ETag"]}
        if self.read(name) != old:
            return False
        with self._errors(name):
            try:
                self._put(path, new, condition)
            except OSError as error:
                if "ConditionalRequestConflict" in str(error.__cause__):
                    return False
                if self.read(name) == old:  # so the store takes no such condition
                    self._takes_conditions = False
                    self._put(path, new, {})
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

    def _create(self, name: str, size: int, chunks: Chunks) -> None:
        """A small one goes by a conditional write, which spares a request."""
        if size > spooled_bytes.IN_MEMORY_BYTES or not self._takes_conditions:
            super()._create(name, size, chunks)
            return
        content = SpooledBytes(chunks)
        try:
            self._put(self._prefix + name, content, {"IfNoneMatch": "*"})
        except OSError:
            if (found := self.read(name)) is None:
                raise
            if found != content:  # or else it was stored, and only the answer was lost
                raise self._taken(name) from None

    def _listing(self) -> Iterator[tuple[str, Info]]:
        for stored in list_folder(self._page, "", recursive=True) or ():
            yield self._prefix + stored.name, {"size": stored.size, "ETag": stored.tag}

    def _page(self, query: PageQuery) -> Page:
        """Asked of the client that writes, since only that one follows fsspec's settings."""
        bucket, _, prefix = self._prefix.partition("/")
        request = {"Bucket": bucket, "Prefix": prefix + query.folder, **self._filesystem.req_kw}
        request |= {} if query.recursive else {"Delimiter": "/"}
        request |= {"ContinuationToken": query.token} if query.token else {}
        try:
            page = self._filesystem.call_s3("list_objects_v2", **request)
        except FileNotFoundError:  # the first write says that there is no such bucket
            page = {}
        objects = [
            SourceObject(found["Key"].removeprefix(prefix), found["Size"], tag=tag_in(found))
            for found in page.get("Contents", ())
        ]
        folders = [found["Prefix"].removeprefix(prefix) for found in page.get("CommonPrefixes", ())]
        token = page["NextContinuationToken"] if page.get("IsTruncated") else None
        return Page(objects, folders, token)

    def _put(self, path: str, content: SpooledBytes, condition: dict[str, str]) -> None:
        """By one request, since only that takes a condition on every store."""
        filesystem, (bucket, key, _) = self._filesystem, self._filesystem.split_path(path)
        if is_large := content.size > spooled_bytes.IN_MEMORY_BYTES:
            # botocore rewinds a file before it tries again. s3fs would send only the rest.
            filesystem, _ = writable_filesystem(self._given_url)
            filesystem.retries = 1
        body = content.rewound() if is_large else bytes(content)
        filesystem.call_s3("put_object", Bucket=bucket, Key=key, Body=body, **condition)


class _FolderStore(Store):
    folder: Path

    def __init__(self, url: str) -> None:
        self.folder = Path(url).resolve()
        self._space = DiskSpace(self.folder)
        super().__init__(str(self.folder))

    def swap(self, name: str, old: SpooledBytes | None, new: SpooledBytes) -> bool:
        scratch = self.folder / STATE_FOLDER
        with self._errors(name):
            scratch.mkdir(parents=True, exist_ok=True)
            with opened(scratch) as folder:
                with suppress(OSError):  # some file systems have no locks
                    fcntl.flock(folder, fcntl.LOCK_EX)
                if self.read(name) != old:
                    return False
                remove_temporaries(scratch)
                self._replace(name, new, scratch)
        return True

    def present_tags(self) -> Callable[[str], str | None]:
        return self._present_tag

    def publish(self, name: str, content: SpooledBytes) -> None:
        with self._errors(name):
            self._replace(name, content)

    def flush(self) -> None:
        with self._errors(""):
            flush_file_system(self.folder)

    def remove(self, name: str) -> None:
        super().remove(name)
        with suppress(OSError):  # at the first folder that holds something else
            for parent in Path(name).parents[:-1]:
                (self.folder / parent).rmdir()

    def _listing(self) -> Iterator[tuple[str, Info]]:
        for _, child in walk(self.folder, guard=lambda _: suppress(OSError)):
            if not child.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError):  # as the lease's temporary file may be
                    yield child.path, self._info(child.path)

    def _info(self, path: str) -> Info:
        """An mtime can be set back, so the tag has the ctime too."""
        status = os.lstat(path)
        return {"size": status.st_size, "mtime": f"{status.st_mtime}:{status.st_ctime_ns}"}

    def _rename(self, path: str, to: str) -> None:
        os.rename(path, to)

    def _replace(self, name: str, content: SpooledBytes, scratch: Path | None = None) -> None:
        with replacing(self.folder / name, scratch) as temporary, temporary.open("wb") as out:
            out.writelines(content.chunks())

    def _write(self, path: str, size: int, chunks: Chunks) -> None:
        parent = os.path.dirname(path)
        if os.path.realpath(parent) != parent:
            raise DestinationError(
                f"{printable(parent)} is a link or lies under one, and could lead back to the "
                "data. Remove the link, or choose another OUT."
            )
        os.makedirs(parent, exist_ok=True)
        with FileWriter(path, self._space, size) as writer:
            offset = 0
            for chunk in chunks:
                writer.write(offset, chunk)
                offset += len(chunk)
            os.fsync(writer.descriptor)

    def _errors(self, name: str) -> AbstractContextManager[None]:
        return disk_errors(self.folder / name)


def open_store(url: str) -> Store:
    url = absolute_url(re.sub("^local://", "file://", url))  # fsspec has both names
    protocol = protocol_of(url)
    return (_FolderStore if protocol == LOCAL else _S3Store if protocol in S3 else Store)(url)


def size_in(tag: str) -> int:
    return int(tag.partition(":")[0])


def is_telling(tag: str) -> bool:
    """Whether it has more than a size, which is all that some stores tell."""
    return bool(tag) and not tag.endswith(":")


def is_unfinished(name: str) -> bool:
    """Whether it is a file that a pack was writing when it was killed."""
    return bool(_UNFINISHED.fullmatch(name.rpartition("/")[2]))


def _tag(info: Info) -> str:
    return f"{info['size']}:{tag_in(info) or ''}"
