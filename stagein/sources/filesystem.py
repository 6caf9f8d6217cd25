"""Any other URL that fsspec can open."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import fsspec

from stagein.model import Digests, SourceObject
from stagein.runtime.threads import interruptibly, parallel_map
from stagein.sources.base import STAT_THREADS, ObjectReader, Source
from stagein.sources.failures import (
    Denied,
    Missing,
    TransientError,
    changed,
    contacting,
    resized,
    source_errors,
)
from stagein.sources.local_tags import is_same_version
from stagein.sources.meter import Meter
from stagein.sources.redaction import redact
from stagein.sources.retry import RetryingReader, retrying
from stagein.sources.s3_checksums import from_base64
from stagein.sources.urls import S3, as_prefix, protocol_of, url_parts

# Each file system has its own word for what changes when a file is replaced.
TAG_KEYS = (
    "ETag",
    "etag",
    "generation",
    "xet_hash",
    "mtime",
    "last_modified",
    "modify",
    "CRC",
    "created",
)

GCS = ("gs", "gcs")  # which keeps the CRC-32C of every object

T = TypeVar("T")


def uncached_filesystem(
    url: str, requester_pays: bool = False, **options: Any
) -> tuple[fsspec.AbstractFileSystem, str]:
    if protocol_of(url) in S3:
        from stagein.sources.s3fs_options import s3fs_options

        options |= s3fs_options(redact(url), requester_pays)
    with source_errors(url):
        filesystem, path = fsspec.core.url_to_fs(
            url, skip_instance_cache=True, use_listings_cache=False, **options
        )
    return filesystem, path


class FilesystemSource(Source):
    def __init__(self, url: str, meter: Meter) -> None:
        self.url = redact(url)
        self._meter = meter
        self._given_url = url
        self._host = url_parts(url)._replace(path="")
        self._opened: tuple[fsspec.AbstractFileSystem, str] | None = None
        # A file system may be one connection or one open archive, which threads cannot share.
        self._one_at_a_time = threading.Lock()

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        found = parallel_map(self._stat_one, dict.fromkeys(names), STAT_THREADS)
        return {stored.name: stored for stored in found if stored}

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[SourceObject] | None:
        prefix = as_prefix(folder)

        def find(filesystem: Any, path: str) -> Sequence[SourceObject]:
            infos = _files_under(filesystem, path, recursive)
            start = as_prefix(path)
            names = {name.lstrip("/"): info for name, info in sorted(infos.items())}
            return [
                _described(prefix + name.removeprefix(start), info)
                for name, info in names.items()
                if name.startswith(start) and not name.endswith("/")
            ]

        try:
            return self._retrying(prefix, find)
        except Missing:
            return []
        except Denied:
            return None

    def open(self, stored: SourceObject) -> ObjectReader:
        name, subject = stored.name, self.subject(stored.name)
        first_seen: dict[str, str | None] = {"tag": stored.tag} if stored.tag else {}

        def check_version() -> None:
            info = self._call(name, lambda fs, path: fs.info(path), may_stall=True)
            now = _described(name, info)
            if now.size != stored.size:
                raise resized(subject, info["size"], stored.size)
            if not stored.digests and not is_same_version(
                now.tag, first_seen.setdefault("tag", now.tag)
            ):
                raise changed(subject)

        def read_once(offset: int, buffer: memoryview) -> None:
            def read_step(step: memoryview) -> int:
                nonlocal offset
                span = {"start": offset, "end": offset + len(step)}
                data = self._call(name, lambda fs, path: fs.cat_file(path, **span), may_stall=True)
                if len(data) > len(step):
                    raise TransientError("the server answered with other bytes than were asked for")
                step[: len(data)] = data
                offset += len(data)
                return len(data)

            if not first_seen:
                check_version()
            filled = self._meter.fill(buffer, read_step)
            check_version()
            if filled < len(buffer):
                raise TransientError("the data ended early")

        return RetryingReader(read_once, subject)

    def stated_digests(self, stored: SourceObject) -> Digests:
        if protocol_of(self.url) not in GCS:
            return ()
        info = self._retrying(stored.name, lambda filesystem, path: filesystem.info(path))
        if tag_in(info) != stored.tag:
            raise changed(self.subject(stored.name))
        return from_base64("crc32c", info.get("crc32c") or "")

    def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened and hasattr(opened[0], "close") and not opened[0].async_impl:
            with suppress(OSError):
                opened[0].close()

    def _call(self, name: str, action: Callable[[Any, str], T], may_stall: bool = False) -> T:
        """One attempt at `action`, which is given the file system and the path of `name`."""
        timeout = self._meter.policy.stall_timeout if may_stall else math.inf
        with contacting(self._host), source_errors(self.subject(name)), ExitStack() as locked:
            locked.enter_context(self._one_at_a_time)
            if not self._opened:
                url, pays = self._given_url, self._meter.policy.requester_pays
                self._opened = interruptibly(lambda: uncached_filesystem(url, pays))
            filesystem, root = self._opened
            if filesystem.async_impl:  # which threads can share
                locked.close()
            path = f"{root.rstrip('/')}/{name}" if root else name
            try:
                return interruptibly(lambda: action(filesystem, path), timeout)
            except (ConnectionError, TimeoutError, EOFError):
                self._opened = None  # the next attempt connects anew
                raise

    def _stat_one(self, name: str) -> SourceObject | None:
        try:
            info = self._retrying(name, lambda filesystem, path: filesystem.info(path))
        except Missing:
            return None
        return None if info["type"] == "directory" else _described(name, info)

    def _retrying(self, name: str, action: Callable[[Any, str], T]) -> T:
        return retrying(lambda: self._call(name, action), self.subject(name))


def _files_under(filesystem: Any, path: str, recursive: bool) -> dict[str, Any]:
    """`find` takes a folder that it cannot read for an empty one, so each of those is asked."""
    filesystem.ls(path)
    walks = recursive and not filesystem.async_impl  # an object store lists all at once
    infos = filesystem.find(path, maxdepth=None if recursive else 1, withdirs=walks, detail=True)
    folders = {name for name, info in infos.items() if walks and info.get("type") == "directory"}
    parents = {name.rstrip("/").rpartition("/")[0] for name in infos}
    for folder in folders:
        if folder.rstrip("/") not in parents:
            filesystem.ls(folder)
    return {name: info for name, info in infos.items() if name not in folders}


def tag_in(info: Mapping[str, Any]) -> str | None:
    return next((str(info[key]) for key in TAG_KEYS if info.get(key)), None)


def _described(name: str, info: Mapping[str, Any]) -> SourceObject:
    tag = tag_in(info)
    if "ino" in info:  # a local file, whose mtime can be set back; `created` is its ctime
        tag = f"{tag}:0:{info.get('nlink')}:{info.get('created')}"
    return SourceObject(name, int(info["size"]), tag=tag)
