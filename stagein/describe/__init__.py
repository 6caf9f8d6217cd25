"""`stagein manifest`: a transfer manifest for data where it lies. Nothing is copied."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import repeat, starmap
from operator import itemgetter

from stagein.describe.digests import hashes_of_each
from stagein.describe.output import ManifestFile
from stagein.describe.subject import subject_at
from stagein.errors import ManifestError, UsageError
from stagein.manifests import piece_list
from stagein.manifests.piece_list import is_list_of
from stagein.model import Item, SourceObject
from stagein.packing.document import Document, StreamedFiles, encoded, require_readable
from stagein.packing.log import LogEntry, open_log
from stagein.paths import matches, printable
from stagein.progress import Tally, current_progress
from stagein.sources import ReadPolicy, redact
from stagein.spool import Spool, sorted_spool


@dataclass(frozen=True)
class Description:
    url: str  # of the manifest
    data_url: str | None  # for --from, unless the data is beside the manifest
    host: str
    created: str
    files: int
    bytes: int
    bytes_read: int

    ok = True  # a failure is raised


def describe(
    source: str,
    output: str,
    policy: ReadPolicy,
    *,
    exclude: Sequence[str] = (),
    force: bool = False,
    overwrite: bool = False,
) -> Description:
    """Writes the manifest of a folder, a list or a pattern, unless its files change meanwhile."""
    file, progress = ManifestFile(output), current_progress()
    previous = file.previous(policy, overwrite)

    def wanted_in(data_url: str) -> Callable[[str], bool]:
        own_path = file.path_in(data_url)

        def is_own(path: str) -> bool:
            return own_path is not None and (path == own_path or is_list_of(own_path, path))

        return lambda path: not (is_own(path) or matches(path, exclude))

    progress.start("list")
    host, data_url, items, require_unchanged = subject_at(source, policy, exclude, wanted_in)
    _require_describable(items, source)
    tally = Tally(progress)
    with open_log(file.url, "manifest") as log:
        if force:
            log.rewrite([])
        hashes = hashes_of_each(items, data_url, policy, log, tally)
        progress.start("look for changes")
        require_unchanged()
        document = _document(
            items, (entry.sha256 for entry in hashes), host, previous.get("created")
        )
        if listed := _piece_list(items, hashes):
            document[piece_list.KEY] = file.write_piece_list(listed)
        if not _is_same(
            document, previous
        ):  # the same data keeps its `created`, so nodes see nothing new
            document["created"] = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S")
            file.write(encoded(document))
            file.remove_piece_list(previous, unless_of=document)
        log.rewrite(hashes)
    size = sum(item.size or 0 for item in items)
    elsewhere = None if file.path_in(data_url) == file.name else redact(data_url)
    return Description(
        file.url, elsewhere, host, document["created"], len(items), size, tally.total
    )


def _require_describable(items: Sequence[Item], source: str) -> None:
    """Refuses, before the first byte, what would give a manifest that `sync` cannot use."""
    if not items:
        raise UsageError(f"No file of {redact(source)} is left to describe. Check --exclude.")
    for item in items:
        if (name := item.objects[0].name) != item.path:
            raise UsageError(
                f"A manifest cannot name the object {printable(name)!r}, which is no plain path. "
                "Rename it, or leave it out with --exclude."
            )
    blank = _document(items, repeat("0" * 64, len(items)), source, "0" * 19)
    try:
        require_readable(blank, encoded(blank))
    except ManifestError as error:
        raise ManifestError(
            f"The manifest of {len(items):,} files would be too large: {error}. "
            "Describe its subfolders one by one, or use `stagein pack --tar`."
        ) from None


def _document(
    items: Sequence[Item], sha256s: Iterable[str], host: str, created: object
) -> Document:
    def entry(item: Item, sha256: str) -> tuple[str, Document]:
        runs = {"executable": True} if item.executable else {}
        return item.path, {"bytes": item.size, "sha256": sha256} | runs

    files = StreamedFiles(Spool(starmap(entry, zip(items, sha256s, strict=True))))
    return {"host": host, "created": created, "indexes": True, "files": files}


def _is_same(document: Document, previous: Document) -> bool:
    files = previous.get("files")
    if not isinstance(files, Mapping) or document | {"files": None} != previous | {"files": None}:
        return False
    by_name = itemgetter(0)
    return sorted_spool(document["files"].items(), by_name) == sorted_spool(files.items(), by_name)


def _piece_list(items: Sequence[Item], hashes: Sequence[LogEntry]) -> bytes:
    def as_stated(item: Item, sha256: str) -> Item:
        return Item(item.path, (SourceObject(item.path, item.size, (("sha256", sha256),)),))

    large = ((item, entry) for item, entry in zip(items, hashes, strict=True) if entry.pieces)
    return piece_list.encode((as_stated(item, e.sha256), e.pieces) for item, e in large)
