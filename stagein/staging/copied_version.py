"""The version of a staged folder's copy. Its indexes are copied too, since it has no manifest."""

import re
from collections.abc import Sequence
from contextlib import closing

from stagein.destination.disk_space import DiskSpace
from stagein.destination.layout import CATALOG_ENDING, CATALOG_FOLDER, Destination
from stagein.destination.publish import Version
from stagein.destination.receipt import Origin, Receipt
from stagein.destination.records import Record, version_of
from stagein.destination.work import Attempt
from stagein.errors import DataError
from stagein.model import Chunks, FileEntry
from stagein.paths import clean_path, printable
from stagein.peers.feed import spans_of
from stagein.peers.parents import NoPeer, Parents
from stagein.peers.protocol import derived_identity
from stagein.shards import Indexed
from stagein.staging.catalog import finish_version
from stagein.transfer.writer import write_file

_CATALOG = re.compile(rf"{re.escape(CATALOG_FOLDER)}/(\w+)\.(pq|parquet)")  # as in either format


def copied_version(
    destination: Destination,
    origin: Origin,
    records: Sequence[Record],
    original: Receipt,
    parents: Parents,
) -> Version:
    attempt = Attempt(destination.work)
    try:
        _copy_indexes(derived_identity(original.version), parents, attempt)
        indexed = Indexed(original.shards, original.samples, original.warnings)
        version = finish_version(attempt, origin, records, indexed)
        if (found := version_of([*records, version.derived])) != original.version:
            raise DataError(
                f"This copy would be version {found}, but {origin.source} is {original.version}. "
                "A file that has no hash at its origin has changed. Add --force to copy all anew."
            )
        return version
    except BaseException as error:
        attempt.close()
        raise error.error if isinstance(error, NoPeer) else error from None


def _copy_indexes(identity: str, parents: Parents, attempt: Attempt) -> None:
    def chunks(entry: FileEntry) -> Chunks:
        for span in spans_of(identity, entry):
            if isinstance(content := parents.spans([span])[0], NoPeer):
                raise content
            yield content

    peer, listing = parents.listing(identity, "its catalog", attempt.folder)
    with closing(listing):
        for entry, *_ in listing.members():
            catalog = _CATALOG.fullmatch(entry.path)
            if catalog and catalog[1] == "files":  # it names the node, so it is made anew
                continue
            if catalog or _is_plain(entry.path):
                path = f"{CATALOG_FOLDER}/{catalog[1]}{CATALOG_ENDING}" if catalog else entry.path
                file, space = attempt.place_for(path), DiskSpace(attempt.folder, 0)
                if write_file(file, entry.path, chunks(entry), space, None).sha256 == entry.sha256:
                    continue
            raise DataError(
                f"{printable(entry.path)} at {peer.url} is not as its record says, or is no index. "
                "Run `stagein audit --repair` there."
            )


def _is_plain(path: str) -> bool:
    try:
        return bool(path) and clean_path(path) == path
    except ValueError:
        return False
