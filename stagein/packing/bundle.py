"""A file or tarball, which `sync` reads as one item, and the one pass that hashes it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from stagein.archive.cursor import Cursor
from stagein.destination.records import entry_digest
from stagein.hashing import PIECE_DIGESTS, Checksums
from stagein.model import PIECE_BYTES, SMALL_BYTES, Chunks, FileEntry, Untar
from stagein.packing.tree import OnEntry, TreeEntry, changed
from stagein.progress import Bar, Progress
from stagein.runtime.cancellation import raise_if_cancelled


class BundleHashes(NamedTuple):
    parts: list[str]
    whole: str
    digest: int  # what its files and links add to the version
    pieces: str = ""  # for the piece list, in hex, if it has several


@dataclass(eq=False)
class Bundle:
    path: str  # in the manifest
    root: Path  # the packed folder
    origin: str  # the path of the file or folder that it is made of
    size: int
    stamp: str  # differs after any change to what it is made of
    objects: dict[str, int]  # the sizes of its parts, by the names that a first pack gives them
    chunks: Callable[[OnEntry], Chunks]
    file: TreeEntry | None = None
    untar: Untar | None = None
    files: int = 1  # and links
    cut: str = ""  # where a tarball begins in its folder
    hashes: BundleHashes | None = None
    names: Sequence[str] = ()  # of its objects in OUT, once it is placed
    missing: Collection[str] = ()  # those of them that OUT lacks

    @property
    def missing_sizes(self) -> dict[str, int]:
        sizes = zip(self.names, self.objects.values(), strict=True)
        lacking = set(self.missing)
        return {name: size for name, size in sizes if name in lacking}

    @property
    def missing_parts(self) -> dict[str, tuple[int, str]]:
        """Each one's size, and its sha256 if that is known yet."""
        hashes = dict(zip(self.names, self.hashes.parts, strict=True)) if self.hashes else {}
        return {name: (size, hashes.get(name, "")) for name, size in self.missing_sizes.items()}

    @property
    def made_from(self) -> str:
        """What its objects depend on: the content, and the size of a part."""
        return f"{self.stamp}:{next(iter(self.objects.values()))}"

    def bar(self, progress: Progress, total: int) -> AbstractContextManager[Bar | None]:
        """A small one has none: it would never show, and `progress` remembers each title."""
        return progress.bar(self.path, total) if self.size > SMALL_BYTES else nullcontext()

    def read(
        self,
        progress: Progress,
        take: Callable[[str, Chunks], None] = lambda name, chunks: None,
        on_part: Callable[[str, str], None] = lambda name, sha256: None,
    ) -> BundleHashes:
        """Reads it all, and keeps its hashes. Each part goes to `take`, its hash to `on_part`."""
        digest, sha256, parts = 0, "", []

        def on_entry(entry: FileEntry) -> None:
            nonlocal digest, sha256
            digest, sha256 = digest + entry_digest(entry), entry.sha256 or ""

        def part(start: int, end: int) -> Chunks:
            for chunk in own.tee(whole.tee(cursor.span(start, end - start))):
                raise_if_cancelled()
                yield chunk
                progress.advance(len(chunk), bar)
            if not cursor.reaches(end) or (end == self.size and cursor.reaches(end + 1)):
                raise changed(self.root, self.origin)

        # A file is hashed as it is read, and an only part is the whole.
        cursor, is_split = Cursor(self.chunks(on_entry)), len(self.objects) > 1
        listed = [PIECE_DIGESTS] if self.size > PIECE_BYTES else []
        whole = Checksums(["sha256", *listed] if self.untar else listed)
        with self.bar(progress, self.size) as bar:
            for name, size in self.objects.items():
                raise_if_cancelled()
                own = Checksums(["sha256"] if is_split else [])
                take(name, chunks := part(whole.size, whole.size + size))
                for _ in chunks:
                    pass
                sha256 = whole.digest("sha256") if self.untar else sha256
                parts.append(own.digests().get("sha256", sha256))
                on_part(name, parts[-1])
        self.hashes = BundleHashes(parts, sha256, digest, whole.digests().get(PIECE_DIGESTS, ""))
        return self.hashes
