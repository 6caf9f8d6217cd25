"""Gives a manifest's items the hashes that the checksum lists beside it have for them."""

import logging
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace

from stagein.errors import HashMismatch
from stagein.manifests.beside import Beside, Listed, disagreement
from stagein.manifests.cross_checked import cross_checked
from stagein.model import Copy, Decompress, Digests, Item, Manifest, SourceObject, Untar
from stagein.spool import Index, Keys, Spool

_log = logging.getLogger(__name__)


def with_listed_hashes(
    manifest: Manifest, beside: Beside, is_chosen: Callable[[Item], bool]
) -> Manifest:
    """Raises if two hashes of a chosen item contradict each other."""
    if not beside.listed:
        return manifest
    lists = _Lists(manifest, beside)

    def checked(item: Item) -> Item:
        try:
            return lists.added_to(item).identified()
        except HashMismatch:
            if is_chosen(item):
                raise
            return item

    items = Spool(map(checked, manifest.items))
    if name := lists.first_used:  # the error for a wrong hash cannot say where it is from
        _log.info("Checking against %s too, unless you --exclude %s.", name, shlex.quote(name))
    return replace(manifest, items=items)


class _Lists:
    def __init__(self, manifest: Manifest, beside: Beside) -> None:
        self._listed = beside.listed
        self._paths = Keys(line.path.rstrip(" \t") for line in beside.listed)
        # A repository's own hashes, which the plan would look up, must stay an item's first.
        self._files = Index(beside.files, lambda stored: stored.name if stored.digests else None)
        # After an update, an object under the name of a pack's file may be an old one.
        self._is_pack = manifest.stated_version is not None
        self.first_used = ""

    def added_to(self, item: Item) -> Item:
        """An item that no hash had proven gets a new identity, so its staged copy is judged anew.

        A file of a listing keeps that of its tag, since a list may outlive a change to the file.
        """
        own = replace(item, objects=tuple(map(self._as_found, item.objects)))
        is_one = len(item.objects) == 1 and isinstance(item.sink, Copy | Untar)
        of_result = self._lines(item.path, lambda line: line.is_of_result or not self._is_pack)
        further: list[tuple[str, str]] = []

        def with_more(part: SourceObject) -> SourceObject:
            lines = self._lines(part.name, lambda line: not (self._is_pack and line.is_of_result))
            further.extend(new := self._new(part.digests, lines + of_result * is_one))
            return replace(part, digests=part.digests + new, is_listed=False) if new else part

        checked = replace(own, objects=tuple(map(with_more, own.objects)))
        if isinstance(sink := item.sink, Decompress):
            further.extend(new := self._new(sink.digests, of_result))
            checked = replace(checked, sink=replace(sink, digests=sink.digests + new))
        elif len(item.objects) > 1:
            sha256 = (("sha256", item.joined_sha256),) if item.joined_sha256 else ()
            new = self._new(sha256 + item.joined_digests, of_result)
            checked = replace(checked, joined_digests=item.joined_digests + new)
        if checked == own:
            return item
        is_known = own.is_hashed or all(part.is_listed and part.tag for part in own.objects)
        return cross_checked(checked, tuple(further)) if is_known else checked

    def _as_found(self, part: SourceObject) -> SourceObject:
        found = None if part.digests else self._files.get(part.name)
        return replace(part, digests=found.digests) if found else part

    def _lines(self, path: str, counts: Callable[[Listed], bool]) -> list[Listed]:
        """A space that an editor left after a name must not hide its line."""
        alike = [self._listed[at] for at in self._paths.positions(path.rstrip(" \t"))]
        exact = [line for line in alike if line.path == path]
        return list(filter(counts, exact or (line for line in alike if line.path.startswith(path))))

    def _new(self, known: Digests, lines: Iterable[Listed]) -> Digests:
        """The digests of other algorithms than the `known`."""
        said = {algorithm: (digest, "the manifest") for algorithm, digest in known}
        for line in lines:
            digest, by = said.setdefault(line.algorithm, (line.digest, line.list_path))
            if digest != line.digest:
                raise disagreement(line, f"{line.path} has {line.algorithm} {digest} by {by}")
            if by == line.list_path:
                self.first_used = self.first_used or by
        return tuple((algorithm, digest) for algorithm, (digest, _) in said.items())[len(known) :]
