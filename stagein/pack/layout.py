"""Decides which objects a folder becomes: files, tarballs, and the parts of large ones."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from stagein.archive.tar import END_MARKER
from stagein.errors import UsageError
from stagein.model import Chunks, Untar
from stagein.pack import tree
from stagein.pack.tarball import member_bytes, tar_chunks
from stagein.pack.tree import TreeEntry
from stagein.paths import clean_path, printable
from stagein.transfer.untar_rules import check_link
from stagein.tree import has_no_link
from stagein.units import format_size

MANIFEST = "manifest.json"
MAX_PARTS = 100_000
_EXTRAS = "extras"  # the tarball for what an object cannot be: links, empty folders, odd names
_MAX_KEY_BYTES = 800  # S3 allows 1,024 with the prefix
_MAX_STEM_BYTES = 200  # leaves room for an ending in a file's name


@dataclass(frozen=True, slots=True)
class Bundle:
    """A file or tarball, which `sync` reads as one item."""

    path: str  # in the manifest
    origin: str  # in the packed folder
    size: int
    stamp: str  # differs after any change to what it is made of
    objects: dict[str, int]  # their sizes, by name
    untar: Untar | None
    chunks: Callable[[], Chunks]
    is_executable: bool = False

    @property
    def is_join(self) -> bool:
        return self.path not in self.objects

    @property
    def made_from(self) -> str:
        """What its objects depend on: the content, and the size of a part."""
        return f"{self.stamp}:{next(iter(self.objects.values()))}"


def lay_out(root: Path, tarred: Sequence[str], part_bytes: int) -> list[Bundle]:
    folders = _tar_folders(root, tarred)
    nodes = [] if "" in folders else list(tree.walk(root, closed=folders))
    layout = _Layout(root, part_bytes, {*(node.path for node in nodes), *tree.top_names(root)})
    bundles, extras = [], []
    parents = {os.path.dirname(node.path) for node in nodes}
    for node in nodes:
        if node.kind == "file" and (node.path == MANIFEST or _can_be_a_key(node.path)):
            bundles.append(layout.file(node))
        elif node.path not in parents and node.path not in folders:
            extras.append(node)
    bundles += map(layout.folder, sorted(folders))
    if extras:
        bundles.append(layout.extras(extras))
    return bundles


class _Layout:
    def __init__(self, root: Path, part_bytes: int, taken: set[str]) -> None:
        self._root, self._part_bytes = root, part_bytes
        self._taken = taken | {MANIFEST}

    def file(self, node: TreeEntry) -> Bundle:
        objects = self._objects(node.path, node.size)
        chunks = partial(tree.read, self._root, node)
        return Bundle(
            node.path, node.path, node.size, node.stamp, objects, None, chunks, node.is_executable
        )

    def folder(self, folder: str) -> Bundle:
        def is_in_the_tarball(path: str) -> bool:
            return _contains(folder, path) and _is_real_folder(self._root, path)

        def nodes() -> Iterator[TreeEntry]:
            if folder:
                yield tree.look(self._root, folder)
            for node in tree.walk(self._root, folder):
                self._check_link(node, is_in_the_tarball)
                yield node

        extract_to, _, top = folder.rpartition("/")
        return self._tarball(folder or "data", folder, Untar(extract_to, top or None), nodes)

    def extras(self, nodes: list[TreeEntry]) -> Bundle:
        members = {node.path: node for node in nodes}

        def bring_along(path: str) -> bool:
            """Adds a folder that a link passes through, without which it cannot be staged."""
            if found := _is_real_folder(self._root, path):
                members.setdefault(path, tree.look(self._root, path))
            return found

        for node in nodes:
            self._check_link(node, bring_along)
        return self._tarball(_EXTRAS, "", Untar(), members.values)

    def _tarball(
        self, stem: str, origin: str, untar: Untar, nodes: Callable[[], Iterable[TreeEntry]]
    ) -> Bundle:
        """Sizes a tarball. Its members are walked again to write it, so memory stays flat."""
        size, stamps = len(END_MARKER), hashlib.sha256()
        for node in nodes():
            size += member_bytes(node, untar.extract_to)
            stamps.update(os.fsencode(f"{node.path}\0{node.stamp}\0"))
        [path] = self._free_names(stem, [".tar"])

        def chunks() -> Chunks:
            return tar_chunks(self._root, nodes(), untar.extract_to)

        objects = self._objects(path, size)
        return Bundle(path, origin, size, stamps.hexdigest(), objects, untar, chunks)

    def _check_link(self, node: TreeEntry, is_real_folder: Callable[[str], bool]) -> None:
        try:
            if node.kind == "link":
                check_link(node.path, node.link_target, is_real_folder)
        except ValueError as reason:
            raise tree.unpackable(self._root, node.path, str(reason)) from None

    def _objects(self, path: str, size: int) -> dict[str, int]:
        # Data named like the manifest travels as a join of one part.
        if size <= self._part_bytes and path != MANIFEST:
            return {path: size}
        parts = max(1, -(-size // self._part_bytes))
        if parts > MAX_PARTS:
            raise UsageError(
                f"{path} ({format_size(size)}) would have {parts:,} parts, and the limit is "
                f"{MAX_PARTS:,}. Give a larger --part-bytes."
            )
        digits = max(2, len(str(parts - 1)))
        names = self._free_names(path, [f".part{index:0{digits}}" for index in range(parts)])
        return {n: min(self._part_bytes, size - i * self._part_bytes) for i, n in enumerate(names)}

    def _free_names(self, wanted: str, endings: list[str]) -> tuple[str, ...]:
        parent, slash, base = wanted.rpartition("/")
        stem = parent + slash + base.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        marks = (f"~{attempt}" if attempt else "" for attempt in count())
        candidates = (tuple(stem + mark + ending for ending in endings) for mark in marks)
        names = next(names for names in candidates if self._taken.isdisjoint(names))
        self._taken.update(names)
        return names


def _tar_folders(root: Path, tarred: Sequence[str]) -> set[str]:
    folders = set()
    for given in tarred:
        try:
            folder = clean_path(os.path.relpath(given, root) if os.path.isabs(given) else given)
        except ValueError:
            folder = None
        if folder is None or not _is_real_folder(root, folder):
            raise UsageError(
                f"--tar {printable(given)} is not a folder inside {printable(str(root))}. "
                "Give its path from there."
            )
        if not _can_be_a_key(folder):
            raise UsageError(
                f"--tar {printable(given)!r} cannot name an object. Tar the folder above it."
            )
        folders.add(folder)
    for folder in folders:
        if outer := [other or "." for other in folders - {folder} if _contains(other, folder)]:
            raise UsageError(f"--tar {folder} lies inside --tar {outer[0]}. Give one of them.")
    return folders


def _contains(folder: str, path: str) -> bool:
    return not folder or f"{path}/".startswith(f"{folder}/")


def _is_real_folder(root: Path, path: str) -> bool:
    folder = os.path.join(root, path).rstrip("/") or "/"
    return os.path.isdir(folder) and has_no_link(folder)


def _can_be_a_key(path: str) -> bool:
    return (
        path.isprintable()
        and len(path.encode()) <= _MAX_KEY_BYTES
        and not _contains(MANIFEST, path)
        and "?versionId=" not in path  # s3fs would take it for a version
    )
