"""Writes the objects of bundles in one pass, hashing each part and the whole on the way."""

from pathlib import Path

from stagein.archive.cursor import Cursor
from stagein.hashing import Checksums
from stagein.model import Chunks
from stagein.pack.layout import Bundle
from stagein.pack.log import LogEntry, PackLog
from stagein.pack.store import Store
from stagein.pack.tree import changed
from stagein.progress import Bar, Progress
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.runtime.threads import parallel_map


def upload(
    root: Path,
    bundles: list[Bundle],
    missing: set[str],
    store: Store,
    log: PackLog,
    progress: Progress,
) -> None:
    """Writes the `missing` objects, largest bundle first. The first failure stops them all."""
    due = [bundle for bundle in bundles if not missing.isdisjoint(bundle.objects)]
    progress.start("pack", sum(bundle.size for bundle in due))
    queue = iter(sorted(due, key=lambda bundle: -bundle.size))

    def write_queued(_: int) -> None:  # a future for each of a million files would fill the memory
        for bundle in queue:
            with progress.bar(bundle.path, bundle.size) as bar:
                write(bundle, bar)

    def write(bundle: Bundle, bar: Bar) -> None:
        cursor, whole = Cursor(bundle.chunks()), Checksums(["sha256"])

        def part(size: int) -> Chunks:
            end = whole.size + size
            for chunk in whole.tee(cursor.span(whole.size, size)):
                raise_if_cancelled()
                yield chunk
                progress.advance(len(chunk), bar)
            if not cursor.reaches(end) or (end == bundle.size and cursor.reaches(end + 1)):
                raise changed(root, bundle.origin)

        for name, size in bundle.objects.items():
            raise_if_cancelled()
            if name in missing:
                # The first part is a prefix of the whole, so it needs no hash of its own.
                own = Checksums(["sha256"] if whole.size else [])
                tag = store.write(name, size, own.tee(part(size)))
                so_far = whole.digests()["sha256"]
                sha256 = own.digests().get("sha256", so_far)
                log.add([LogEntry(name, bundle.made_from, tag, sha256, so_far)])
            else:
                for _ in part(size):  # read again for the hash of the whole
                    pass

    list(parallel_map(write_queued, range(store.writers), store.writers))
