"""--extract: makes the matching files of a manifest into archives to unpack, and joins pieces."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, TypeVar

from stagein.errors import DataError, SourceError, UsageError, bullets
from stagein.impostors import name_impostor
from stagein.manifest_kinds import traits_of
from stagein.manifests import archives_names as names
from stagein.manifests.archives_content import Content, sized, starts_anew
from stagein.manifests.archives_names import Numbered, Series
from stagein.manifests.cross_checked import cross_checked, further_of
from stagein.model import Copy, Extract, Item, Manifest, Untar
from stagein.paths import matches
from stagein.runtime.threads import parallel_map
from stagein.sources import ReadPolicy, Source, open_source
from stagein.sources.base import STAT_THREADS

# Of files that are named alike, this many are read. If they agree, the others are taken to.
SAMPLES = 16
_FORMATS = "tar (plain, gzip, zstd, xz or bzip2) and zip"
_Border = tuple[Series, Numbered, Numbered]  # between two neighbours
_T = TypeVar("_T")
_Answer = TypeVar("_Answer")


class _Archive(NamedTuple):
    """A whole file, or a run of pieces."""

    files: Sequence[Numbered]
    series: Series | None = None

    @property
    def joined(self) -> str | None:
        """The other name that it goes by. A whole `data_00.tar` is not `data.tar`."""
        series = self.series
        if series and (len(self.files) > 1 or not series.is_named_as_archives):
            return series.joined
        return None


def with_extraction(
    manifest: Manifest,
    globs: Sequence[str],
    policy: ReadPolicy,
    alone: bool = False,
    is_chosen: Callable[[Item], bool] = lambda item: True,
    allow_damage: bool = False,
) -> Manifest:
    """The manifest, in which each archive that a glob names is unpacked in its own folder.

    Names propose which files are pieces, and their content decides. For a file that is not at the
    source its name decides, as for all of them if the source is out of reach and `alone` is set.
    An archive that is not chosen for this sync may have faults. With `allow_damage`, a tar's
    pieces need not prove that the first is there.
    """
    if traits_of(manifest.kind).states_shards:
        raise UsageError(
            f"--extract does not go with a manifest of the kind {manifest.kind}, whose shards are "
            "read as they are. To unpack them, give their folder and --no-manifest."
        )
    try:
        with closing(open_source(manifest.data_urls, policy)) as source:
            return _Chooser(manifest, globs, source).manifest(is_chosen, allow_damage)
    except SourceError:
        if not alone:
            raise
        return _Chooser(manifest, globs, None).manifest(is_chosen, allow_damage)


class _Chooser:
    def __init__(self, manifest: Manifest, globs: Sequence[str], source: Source | None) -> None:
        self._manifest, self._globs, self._source = manifest, globs, source
        self._items = {item.path: item for item in manifest.items}
        self._contents: dict[tuple[str, ...], Content | None] = {}

    def manifest(self, is_chosen: Callable[[Item], bool], allow_damage: bool) -> Manifest:
        archives = [each for each in self._candidates() if self._is_named(each, self._globs)]
        unpacked = [item.path for item in self._items.values() if isinstance(item.sink, Untar)]
        for glob in self._globs:
            is_used = any(self._is_named(each, [glob]) for each in archives)
            if not is_used and not any(matches(path, [glob]) for path in unpacked):
                raise self._unmatched(glob)

        items: dict[str, Item | None] = dict(self._items)
        taken, chosen = set(items), []
        for archive in archives:
            paths = [file.path for file in archive.files]
            items |= dict.fromkeys(paths)
            # The joined name is the series', so it suits only an archive that is all of it.
            is_alone = archive.series and len(archive.files) == len(archive.series.files)
            name = archive.joined if is_alone and len(paths) > 1 else None
            taken.add(path := name if name and name not in taken else paths[0])
            items[paths[0]] = item = self._item(path, paths)
            if is_chosen(item):
                chosen.append(archive)
        self._require_archives(chosen)
        if not allow_damage:
            _ask_all(self._require_start, list(filter(_may_lack_start, chosen)))
        has_lost_shards = any(self._items[each.files[0].path].shard for each in archives)
        samples = None if has_lost_shards else self._manifest.samples
        return replace(self._manifest, items=tuple(filter(None, items.values())), samples=samples)

    def _item(self, path: str, paths: Sequence[str]) -> Item:
        objects = tuple(part for each in paths for part in self._items[each].objects)
        sink = Extract(path.rpartition("/")[0])
        if len(paths) == 1:  # a join keeps its own hash
            return replace(self._items[path], sink=sink, shard=None, executable=False)
        further = further_of([self._items[each] for each in paths])
        return cross_checked(Item(path, objects, sink), further)

    def _is_named(self, archive: _Archive, globs: Sequence[str]) -> bool:
        paths = [file.path for file in archive.files]
        if archive.joined and archive.joined not in self._items:  # or else that file is meant
            paths.append(archive.joined)
        return any(matches(path, globs) for path in paths)

    def _candidates(self) -> Iterator[_Archive]:
        """The files that a glob may mean, as archives: a series is cut into runs."""
        files = [path for path, item in self._items.items() if isinstance(item.sink, Copy)]
        files = names.around(files, self._globs)
        alike, numbered = defaultdict[str, list[Series]](list), set[str]()
        for series in sorted(names.series_among(files), key=lambda series: series.files):
            whole = _Archive(series.files, series)
            if self._is_named(whole, self._globs):
                alike[_shape(series.files[0].path)].append(series)
                numbered.update(file.path for file in series.files)
        for runs in parallel_map(self._runs, alike.values(), STAT_THREADS):
            yield from runs
        yield from (_Archive([Numbered(path, "")]) for path in files if path not in numbered)

    def _runs(self, alike: Sequence[Series]) -> list[_Archive]:
        """Cuts each series where another archive starts."""
        borders = [(series, *pair) for series in alike for pair in pairwise(series.files)]
        anew = _sampled(self._starts_anew, borders)
        if not any(anew):  # all pieces, but one of another size may be an archive's last
            borders = list(filter(self._may_be_last, borders))
            anew = _ask_all(self._starts_anew, borders)
        starts = {file.path for (_, _, file), is_new in zip(borders, anew, strict=True) if is_new}
        runs = []
        for series in alike:
            cuts = [at for at, file in enumerate(series.files) if file.path in starts]
            ends = pairwise([0, *cuts, len(series.files)])
            runs += [_Archive(series.files[first:end], series) for first, end in ends]
        return runs

    def _starts_anew(self, border: _Border) -> bool:
        series, previous, file = border
        before, content = self._content(previous), self._content(file)
        if before is None or content is None:
            return series.is_named_as_archives
        if series.is_named_as_archives and before.start == "tar" and content.is_whole_tar:
            return True  # a shard that is cut short must not borrow the next one's bytes
        return starts_anew(before, content, len(series.files))

    def _may_be_last(self, border: _Border) -> bool:
        """Whether the file before the border has another size than its series' first."""
        series, previous, _ = border
        return self._items[previous.path].size != self._items[series.files[0].path].size

    def _require_archives(self, archives: Sequence[_Archive]) -> None:
        """A lone file with an archive's name is not read here: its fetch will judge it."""
        alike = defaultdict[tuple[str, str], list[_Archive]](list)
        for archive in archives:
            path = archive.files[0].path
            if path.lower().endswith(".zip") and f"{path[:-2]}01" in self._items:
                raise DataError(
                    f"{path} is the last volume of a zip that `zip -s` has split, which stagein "
                    "cannot unpack. Make one zip of it with `zip -s 0 IN --out OUT`."
                )
            if len(archive.files) > 1 or not names.is_named_as_archive(path):
                start = archive.files[0].counter if len(archive.files) > 1 else ""
                alike[_shape(path), start].append(archive)
        verdicts = parallel_map(
            lambda group: _sampled(self._fault, group), alike.values(), STAT_THREADS
        )
        if faults := [fault for group in verdicts for fault in group if fault]:
            raise UsageError(
                f"--extract matches what is no archive. It unpacks {_FORMATS}. "
                "Give a narrower glob, or put the files right at the source:" + bullets(faults)
            )
        for archive in archives:
            _require_numbering(archive)

    def _fault(self, archive: _Archive) -> str | None:
        """Why it is no archive. Raises for one that has lost its first or last piece."""
        first, series = archive.files[0], archive.series
        lost_first = _missing(archive, f"The first is missing: no archive starts with {first.path}")
        if (content := self._content(*archive.files)) is None or content.is_empty_tar:
            return None
        if content.start is None:
            if what := name_impostor(content.head):
                return f"{first.path} is {what}"
            if series and first.counter.strip("0a") and _is_named_as_pieces(archive):
                raise lost_first
            return first.path
        if series is None:
            return None
        _require_numbering(archive)
        is_cut = len(archive.files) > 1
        if content.start == "tar" and first.counter.strip("0a"):
            piece_bytes = self._items[first.path].size if is_cut else None
            if content.lacks_whole_records(piece_bytes):
                raise lost_first
        if content.lacks_end:
            last = archive.files[-1]
            following = series.path_of(names.after(last.counter))
            raise _missing(archive, f"It does not end with {last.path}, so {following} is missing")
        return None

    def _require_start(self, archive: _Archive) -> None:
        """Only a plain tar that is cut at a header can lose its first piece and still be read."""
        content, first = self._content(*archive.files), archive.files[0].path
        if content is None or content.start != "tar":
            return
        sizes = {piece.size for piece in map(self._content, archive.files[:-1][:2]) if piece}
        if not content.shows_tar_start(sizes.pop() if len(sizes) == 1 else None):
            raise DataError(
                f"Cannot join the pieces of {archive.joined or first}. They start at {first}, and "
                "nothing shows that no piece before it is missing. Upload what is missing. If "
                "nothing is, number the pieces from 0 or from .001, or add --allow-damage."
            )

    def _content(self, *files: Numbered) -> Content | None:
        """None if a file is not at the source as the manifest says, which the plan will report."""
        paths = tuple(file.path for file in files)
        if self._source and paths not in self._contents:
            objects = [part for path in paths for part in self._items[path].objects]
            found = sized(self._source, objects)
            self._contents[paths] = Content(self._source, found) if found else None
        return self._contents.get(paths)

    def _unmatched(self, glob: str) -> UsageError:
        files = list(self._items)
        joined = {s.joined for s in names.series_among(files) if not s.is_named_as_archives}
        known = sorted(filter(names.is_named_as_archive, {*files, *filter(None, joined)}))
        if not known:
            return UsageError(
                f"--extract {glob!r} matches no file, and none is named like an archive. It "
                f"unpacks {_FORMATS}. Leave it out, or choose among:" + bullets(files)
            )
        return UsageError(
            f"--extract {glob!r} matches no file. Archives here are:" + bullets(known)
        )


def _shape(path: str) -> str:
    """Equal for names that differ only in their folders and numbers."""
    return re.sub(r"[0-9]+", "0", path.rpartition("/")[2])


def _ask_all(ask: Callable[[_T], _Answer], values: Sequence[_T]) -> list[_Answer]:
    return list(parallel_map(ask, values, STAT_THREADS))


def _sampled(ask: Callable[[_T], _Answer], values: Sequence[_T]) -> list[_Answer]:
    """The answer for each value: that of some, from the first to the last, if they all agree."""
    if len(values) > SAMPLES:
        spread = [values[at * (len(values) - 1) // (SAMPLES - 1)] for at in range(SAMPLES)]
        if len(set(answers := _ask_all(ask, spread))) == 1:
            return answers[:1] * len(values)
    return _ask_all(ask, values)


def _is_named_as_pieces(archive: _Archive) -> bool:
    return len(archive.files) > 1 or names.is_named_as_archive(archive.joined or "")


def _may_lack_start(archive: _Archive) -> bool:
    """Whether it opens a series of pieces, and their numbering leaves room for an earlier."""
    files, series = archive
    if series is None or files[0] != series.files[0] or series.counts_from_one:
        return False
    is_cut = len(files) > 1 or (len(series.files) == 1 and series.is_named_as_pieces)
    return is_cut and bool(files[0].counter.strip("0a"))


def _require_numbering(archive: _Archive) -> None:
    files, series = archive
    if series is None or len(files) == 1:
        return
    if files[0] == series.files[0] and not names.is_first(files[0].counter):
        raise _missing(archive, f"The first is missing: they start at {files[0].path}")
    for file, following in pairwise(files):
        if not names.follows(file.counter, following.counter):
            gap = series.path_of(names.after(file.counter))
            raise _missing(archive, f"{gap} is missing: after {file.path} comes {following.path}")


def _missing(archive: _Archive, cause: str) -> DataError:
    return DataError(
        f"Cannot join the pieces of {archive.joined or archive.files[0].path}. {cause}. "
        "Upload what is missing, or give --extract a glob that leaves this archive out."
    )
