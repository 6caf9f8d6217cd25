"""The file that a manifest is written to."""

import os
from contextlib import closing, suppress
from typing import Any

from stagein.destination.durable import disk_errors
from stagein.errors import DestinationError, ManifestError, UsageError
from stagein.manifests import piece_list
from stagein.manifests.context import ReadContext
from stagein.manifests.found import read_document
from stagein.packing.spooled_bytes import SpooledBytes
from stagein.packing.store import open_store
from stagein.sources import ReadPolicy, absolute_url, join_url, open_source, redact, split_url
from stagein.sources.urls import LOCAL, protocol_of


class ManifestFile:
    def __init__(self, given: str) -> None:
        url = absolute_url(given)
        self._folder_url, self.name = split_url(url)
        self.url = redact(url)
        if not self.name or given == "-" or given.endswith("/") or os.path.isdir(url):
            raise UsageError(f"-o {redact(given)} names no file. End it in /manifest.json, say.")
        self._store = open_store(self._folder_url)

    def previous(self, policy: ReadPolicy, overwrite: bool) -> dict[str, Any]:
        """What an earlier run wrote here. Any other file is replaced only with `overwrite`."""
        with closing(open_source([self._folder_url], policy)) as folder:
            stored = folder.stat([self.name]).get(self.name)
            if not (stored and stored.size):
                return {}
            with suppress(ManifestError):
                if (document := read_document(folder, stored)).get("indexes") is True:
                    return document
        if overwrite:
            return {}
        raise DestinationError(
            f"{self.url} is in the way: `stagein manifest` did not write it. Choose another "
            "file, or replace it with --overwrite."
        )

    def path_in(self, folder_url: str) -> str | None:
        """Its path from that folder, if it lies inside."""
        start, own = (f"{_canonical(url)}/" for url in (folder_url, self._folder_url))
        return own.removeprefix(start) + self.name if own.startswith(start) else None

    def write(self, content: SpooledBytes) -> None:
        self._publish(self.name, content)

    def write_piece_list(self, content: bytes) -> dict[str, Any]:
        """Writes it beside the manifest, and returns what the manifest says of it."""
        entry = piece_list.manifest_entry(self.name, content)
        if self._store.read(entry["name"]) != (spooled := SpooledBytes([content])):
            self._publish(entry["name"], spooled)
        return entry

    def remove_piece_list(self, document: dict[str, Any], unless_of: dict[str, Any]) -> None:
        nowhere = ReadContext("", "", "")
        old, new = (piece_list.stated_piece_list(one, nowhere) for one in (document, unless_of))
        is_dropped = old and not (new and new.stored.name == old.stored.name)
        if old and is_dropped and piece_list.is_list_of(self.name, old.stored.name):
            self._store.remove(old.stored.name)

    def _publish(self, name: str, content: SpooledBytes) -> None:
        if folder := self._store.folder:
            with disk_errors(folder):
                folder.mkdir(parents=True, exist_ok=True)
        self._store.publish(name, content)


def _canonical(url: str) -> str:
    if protocol_of(url) == LOCAL:
        return os.path.realpath(url).rstrip("/")
    return redact(join_url(url, "")).replace("s3a://", "s3://", 1)
