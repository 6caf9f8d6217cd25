"""Decides which bundles a folder becomes: files, tarballs, and the parts of large ones."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, count, pairwise
from pathlib import Path

from stagein.archive.tar import END_MARKER
from stagein.disk_dict import DiskDict
from stagein.errors import UsageError
from stagein.model import Chunks, Untar
from stagein.packing import cuts, tree
from stagein.packing.bundle import Bundle
from stagein.packing.bundles import Bundles
from stagein.packing.contents import Contents
from stagein.packing.cuts import MemberRun
from stagein.packing.tarball import member_bytes, tar_chunks
from stagein.packing.tree import OnEntry, TreeEntry
from stagein.paths import clean_path, printable
from stagein.spool import Keys, Spool
from stagein.transfer.untar_rules import check_link
from stagein.tree import has_no_link, walk
from stagein.units import format_size

MANIFEST = "manifest.json"
MAX_PARTS = 100_000
EXTRAS = "extras"  # the tarball for what an object cannot be: links, empty folders, odd names
_MAX_KEY_BYTES = 800  # S3 allows 1,024 with the prefix
_MAX_STEM_BYTES = 200  # leaves room for an ending in a file's name

Members = Callable[[], Iterator[TreeEntry]]
Cuts = Mapping[str, Sequence[str]]  # by --tar folder, which is "" for the whole


class Layout:
    """`folders` has the cuts of the last pack. A tarball that `is_in_out` is never split."""

    def __init__(
        self,
        contents: Contents,
        folders: Cuts,
        part_bytes: int,
        is_in_out: Callable[[Bundle], bool],
    ) -> None:
        self._root, self._entries = contents.root, contents.entries
        self.part_bytes, self._is_in_out = part_bytes, is_in_out
        self._nodes, self._spans = self._sort_out(folders)
        self._claims = DiskDict[None]((name, None) for name in (MANIFEST, *self._spans))
        self.bundles, extras = Bundles(), Spool[TreeEntry]()
        for node, has_content in self._nodes:
            if node.kind == "file" and (node.path == MANIFEST or _can_be_a_key(node.path)):
                self.bundles.add(self._file(node))
            elif not has_content:
                extras.append(node)
        for folder, span in sorted(self._spans.items()):
            for bundle in self._folder(folder, span, folders[folder]):
                self.bundles.add(bundle)
        if extras:
            members = self._with_folders_of_links(partial(iter, extras), "")
            self.bundles.add(self._claimed(self._tarball(EXTRAS, "", "", Untar(), members)))

    def _sort_out(
        self, folders: Collection[str]
    ) -> tuple[Spool[tuple[TreeEntry, bool]], dict[str, range]]:
        """The entries outside the --tar folders, and where each of those lies among all.

        An entry comes with whether it is a folder that holds another.
        """
        nodes, spans = Spool[tuple[TreeEntry, bool]](), dict[str, range]()
        current = "" if "" in folders else None
        in_pairs = pairwise(chain(self._entries, [tree.folder_entry("")]))
        for position, (node, following) in enumerate(in_pairs):
            if current is None or not contains(current, node.path):
                current = node.path if node.kind == "folder" and node.path in folders else None
            if current is None:
                nodes.append((node, contains(node.path, following.path)))
            else:
                start = spans[current].start if current in spans else position
                spans[current] = range(start, position + 1)
        return nodes, spans

    @cached_property
    def _names_of_data(self) -> Keys:
        """It is made when a part or a tarball first needs a name."""
        at_top = (
            (path for path, _ in walk(self._root, lambda _: False)) if "" in self._spans else ()
        )
        return Keys(chain((node.path for node, _ in self._nodes), at_top))

    def _file(self, node: TreeEntry) -> Bundle:
        objects = self._objects(node.path, node.size)
        chunks = partial(tree.read_whole, self._root, node)
        stamp = node.stamp + node.sha256
        bundle = Bundle(node.path, self._root, node.path, node.size, stamp, objects, chunks, node)
        return bundle if node.path in objects else self._claimed(bundle)

    def _within(self, span: range) -> Iterator[TreeEntry]:
        return self._entries.between(span.start, span.stop)

    def _folder(self, folder: str, span: range, old_cuts: Sequence[str]) -> Iterator[Bundle]:
        extract_to, _, top = folder.rpartition("/")

        def sized(span: range) -> Iterator[tuple[TreeEntry, int]]:
            return ((node, member_bytes(node, extract_to)) for node in self._within(span))

        def tarball(run: MemberRun) -> Bundle:
            mark = hashlib.sha256(os.fsencode(run.cut)).hexdigest()[:8]
            ending = f".{mark}" if run.cut or run.span != span else ""
            within = partial(self._within, run.span)
            members = self._with_folders_of_links(within, folder)
            untar = Untar(extract_to, top or None)
            bundle = self._tarball(folder or "data", ending, folder, untar, members)
            bundle.cut = run.cut
            return bundle

        target = cuts.target_bytes(sum(size for _, size in sized(span)))
        for whole in cuts.at_cuts(self._within(span), span.start, old_cuts):
            bundle = tarball(whole)
            is_kept = bundle.size <= 2 * target or bundle.files == 1 or self._is_in_out(bundle)
            for run in [whole] if is_kept else cuts.split(whole, sized(whole.span), target):
                yield self._claimed(bundle if run == whole else tarball(run))

    def _with_folders_of_links(self, members: Members, folder: str) -> Members:
        """Checks the links. Adds the folders that they pass through, which a stage needs."""
        passed: dict[str, TreeEntry] = {}

        def bring_along(path: str) -> bool:
            if found := contains(folder, path) and _is_real_folder(self._root, path):
                passed[path] = tree.folder_entry(path)
            return found

        for node in members():
            try:
                if node.kind == "link":
                    check_link(node.path, node.link_target, bring_along)
            except ValueError as reason:
                advice = " --follow-links packs what links lead to."
                raise tree.unpackable(self._root, node.path, str(reason), advice) from None
        for node in members() if passed else ():
            passed.pop(node.path, None)
        return lambda: chain(members(), passed.values())

    def _tarball(
        self, stem: str, ending: str, origin: str, untar: Untar, members: Members
    ) -> Bundle:
        size, files, stamps = len(END_MARKER), 0, hashlib.sha256()
        for node in members():
            size += member_bytes(node, untar.extract_to)
            files += node.kind != "folder"
            stamps.update(os.fsencode(f"{node.path}\0{node.stamp}{node.sha256}\0"))
        [path] = self._free_names(stem, [f"{ending}.tar"])

        def chunks(on_entry: OnEntry) -> Chunks:
            return tar_chunks(self._root, members(), untar.extract_to, on_entry)

        objects, stamp = self._objects(path, size), stamps.hexdigest()
        return Bundle(path, self._root, origin, size, stamp, objects, chunks, None, untar, files)

    def _objects(self, path: str, size: int) -> dict[str, int]:
        # Data named like the manifest travels as a join of one part.
        if size <= self.part_bytes and path != MANIFEST:
            return {path: size}
        parts = max(1, -(-size // self.part_bytes))
        if parts > MAX_PARTS:
            raise UsageError(
                f"{path} ({format_size(size)}) would have {parts:,} parts, and the limit is "
                f"{MAX_PARTS:,}. Give a larger --part-bytes."
            )
        digits = max(2, len(str(parts - 1)))
        names = self._free_names(path, [f".part{index:0{digits}}" for index in range(parts)])
        return {n: min(self.part_bytes, size - i * self.part_bytes) for i, n in enumerate(names)}

    def _free_names(self, wanted: str, endings: list[str]) -> tuple[str, ...]:
        parent, slash, base = wanted.rpartition("/")
        stem = parent + slash + base.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        marks = (f"~{attempt}" if attempt else "" for attempt in count())
        candidates = (tuple(stem + mark + ending for ending in endings) for mark in marks)
        return next(names for names in candidates if not any(map(self._is_taken, names)))

    def _is_taken(self, name: str) -> bool:
        return name in self._claims or name in self._names_of_data

    def _claimed(self, bundle: Bundle) -> Bundle:
        self._claims.update(dict.fromkeys([bundle.path, *bundle.objects]))
        return bundle


def tar_folders(root: Path, tarred: Sequence[str], follow_links: bool) -> set[str]:
    """The folders that --tar names, as paths from `root`."""
    folders = set()
    for given in tarred:
        try:
            folder = clean_path(os.path.relpath(given, root) if os.path.isabs(given) else given)
        except ValueError:
            folder = None
        if folder is None or not (
            os.path.isdir(root / folder) if follow_links else _is_real_folder(root, folder)
        ):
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
        if outer := [other or "." for other in folders - {folder} if contains(other, folder)]:
            raise UsageError(f"--tar {folder} lies inside --tar {outer[0]}. Give one of them.")
    return folders


def contains(folder: str, path: str) -> bool:
    return not folder or f"{path}/".startswith(f"{folder}/")


def _is_real_folder(root: Path, path: str) -> bool:
    folder = os.path.join(root, path).rstrip("/") or "/"
    return os.path.isdir(folder) and has_no_link(folder)


def _can_be_a_key(path: str) -> bool:
    return (
        path.isprintable()
        and len(path.encode()) <= _MAX_KEY_BYTES
        and not contains(MANIFEST, path)
        and "?versionId=" not in path  # s3fs would take it for a version
    )
