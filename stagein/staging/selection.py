"""The part of a manifest that --only, --exclude and --split choose, with indexes that fit it."""

import logging
import posixpath
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from stagein.destination.part import Part, Split
from stagein.errors import UsageError, bullets
from stagein.formats.mds import entries as mds_entries
from stagein.formats.registry import could_hold_samples, fit, is_index, listed_in, stem_of
from stagein.manifest_kinds import traits_of
from stagein.manifests.source_indexes import indexes_above, read_indexes
from stagein.model import CutSamples, Extract, Item, Manifest, SourceObject, Untar
from stagein.paths import matches
from stagein.shards.files import gets_indexes
from stagein.shards.shares import deal, find_groups
from stagein.sources import Source, open_source
from stagein.spool import Keys, Spool, Subset, batched
from stagein.staging.job import SyncOptions
from stagein.staging.survey import Survey
from stagein.units import counted

_log = logging.getLogger(__name__)


class Selection(NamedTuple):
    manifest: Manifest
    # What the globs leave out, which --prune spares. It does delete the shards of other shares.
    unselected: Set[str]
    part: Part  # without globs, if they leave nothing out


def select(whole: Manifest, options: SyncOptions) -> Selection:
    """It asks the source only for what a part needs: its indexes, and sizes for a split."""
    part = Part.of(options.only, options.exclude, options.split)
    if options.split is not None:  # a job that runs on one node finds what it would on two
        whole = replace(whole, wants_indexes=True)
    items = named = named_items(whole, options)
    _warn_of_unmatched(whole, options.exclude)
    if len(named) == len(whole.items):
        part = replace(part, only=(), exclude=())
    if not part:
        return Selection(whole, frozenset(), part)
    is_all = len(named) == len(whole.items)
    unselected = Keys(i.path for i in (() if is_all else whole.items) if not is_chosen(i, options))
    with closing(open_source(whole.data_urls, options.read_policy())) as source:
        indexes = read_indexes(source, _indexes_to_fit(whole, named, part))
        indexes |= {p: text for p, text in whole.fitted_indexes if not matches(p, part.exclude)}
        if part.split:
            items = _share(named, part.split, indexes, source)
    return Selection(_with_indexes(whole, items, indexes, unselected), unselected, part)


def named_items(whole: Manifest, options: SyncOptions) -> Sequence[Item]:
    """The items that the globs choose. Raises for a part that cannot be meant."""
    if not Part.of(options.only, options.exclude, options.split):
        return whole.items
    for glob in options.only:
        if not any(is_named(item, [glob]) for item in whole.items):
            raise UsageError(
                f"--only {glob!r} matches no item. It chooses whole items, which here are:"
                + bullets(item.path for item in whole.items)
            )
    if items := Subset.where(whole.items, partial(is_chosen, options=options)):
        return items
    raise UsageError("--exclude leaves nothing to stage. In its globs, * also matches /.")


def is_chosen(item: Item, options: SyncOptions) -> bool:
    is_wanted = not options.only or is_named(item, options.only)
    return is_wanted and not is_named(item, options.exclude)


def is_named(item: Item, globs: Sequence[str]) -> bool:
    """A tarball goes by its own name, by the folder that it makes, or by any of its pieces."""
    names = [item.path]
    if isinstance(item.sink, Extract):
        names += [piece.name for piece in item.objects]
    if isinstance(item.sink, Untar):
        folder = top_folder(item.sink)
        names += [folder, f"{folder}/"] if folder else []
    return any(matches(name, globs) for name in names)


def top_folder(sink: Untar) -> str:
    """The folder that holds all of a tarball's members, as far as the manifest tells."""
    return "/".join(filter(None, (sink.extract_to, sink.top)))


def _warn_of_unmatched(whole: Manifest, exclude: Sequence[str]) -> None:
    """No error, since a glob such as '*.tmp' is meant for files that come and go."""
    for glob in exclude:
        others = chain((path for path, _ in whole.fitted_indexes), (s.name for s in whole.listing))
        names_item = any(is_named(item, [glob]) for item in whole.items)
        if not names_item and not any(matches(path, [glob]) for path in others):
            _log.warning(
                "--exclude %r matches no item. A glob starts at the top of SOURCE, and does not "
                "look into archives.",
                glob,
            )


def _indexes_to_fit(whole: Manifest, named: Sequence[Item], part: Part) -> list[Item]:
    if (traits := traits_of(whole.kind)).states_shards:
        return []
    chosen = Keys(item.path for item in named)
    # Releases before --exclude and --split counted such an index in the version, as it is.
    keeps_named = traits.hashes_every_file and not (part.exclude or part.split)

    def is_fitted(index: Item) -> bool:
        if matches(index.path, part.exclude):
            return False
        return not keeps_named if index.path in chosen else gets_indexes(whole)

    def shards(items: Sequence[Item]) -> Iterator[str]:
        for item in items:
            if isinstance(item.sink, Untar):
                yield f"{top_folder(item.sink)}/"
            elif could_hold_samples(item.path) and not is_index(item.path):
                yield item.path

    found = indexes_above(named, shards(whole.items)) + indexes_above(whole.items, shards(named))
    return list({index.path: index for index in found if is_fitted(index)}.values())


def _with_indexes(
    whole: Manifest, items: Sequence[Item], indexes: Mapping[str, bytes], unselected: Set[str]
) -> Manifest:
    """An index that lists a shard which is left out is staged in a fitted form, or not at all."""
    chosen = Keys(item.path for item in items)
    left_out = Subset.where(whole.items if indexes else (), lambda item: item.path not in chosen)
    gone, hides_shards = Keys(item.path for item in left_out), any(map(_is_tarball, left_out))
    has_tarballs = any(map(_is_tarball, items))  # then the catalog finishes the fitting
    fitted: dict[str, bytes | None] = {}
    for path, content in indexes.items():
        listed = listed_in(path, content)
        if path in chosen and all(map(gone.isdisjoint, listed)) and not (listed and hides_shards):
            continue
        expects_others = has_tarballs or not (hides_shards or path in unselected)
        is_due = gone.isdisjoint if expects_others else lambda paths: False
        fitted[path] = fit(path, content, chosen, is_due)
    return replace(
        whole,
        items=Subset.where(items, lambda item: item.path not in fitted) if fitted else items,
        samples=None,
        listing=whole.listing if traits_of(whole.kind).is_listing else _listing_with(whole, chosen),
        fitted_indexes=tuple((path, content) for path, content in fitted.items() if content),
    )


def _listing_with(whole: Manifest, chosen: Set[str]) -> Sequence[SourceObject]:
    """Adds the shards that the part leaves out, so that they are not taken for lost ones.

    A tarball stands as the folder that it makes, with a slash at each end.
    """
    names = (
        posixpath.join("/", top_folder(i.sink), "") if isinstance(i.sink, Untar) else i.path
        for i in whole.items
        if _may_hold_shards(i) and i.path not in chosen
    )
    return Spool(chain(whole.listing, map(SourceObject, names)))


def _may_hold_shards(item: Item) -> bool:
    return _is_tarball(item) or could_hold_samples(item.path) or is_index(item.path)


def _is_tarball(item: Item) -> bool:
    return isinstance(item.sink, Untar)


def _share(
    items: Sequence[Item], split: Split, indexes: Mapping[str, bytes], source: Source
) -> Sequence[Item]:
    sizes, stated = _sizes(items, source), {}
    folders = {item.shard.group for item in items if item.shard}
    for item in items:
        if item.shard and item.shard.format == "datacomp" and len(folders) >= split.shares:
            stated[item.path] = f"{item.shard.group}/"  # a whole folder keeps its global indexes
        elif item.shard or _is_tarball(item):
            stated[item.path] = stem_of(item.path)
    entries = [entry for path in indexes for entry in mds_entries.entries_in(path, indexes[path])]
    specs = (item.shard for item in items if item.shard and item.shard.format == "mds")
    entries += filter(None, (mds_entries.unpack(spec)[0] for spec in specs))
    raw_bytes = {}  # so that a shard has the same share in every form
    for entry in entries:
        name, infos = stem_of(entry["raw_data"]["basename"]), mds_entries.infos_of(entry)
        raw_bytes[name] = sum(infos[role]["bytes"] for role in infos if role.startswith("raw"))
        stated |= {path: name for path in mds_entries.paths_of(entry) if path in sizes}

    groups = find_groups(sizes, stated)
    if len(groups) < split.shares:
        raise UsageError(
            f"--split {split} would leave a share empty, with only "
            f"{counted(len(groups), 'shard')} to divide. Use fewer shares."
        )
    weights = {name: raw_bytes.get(name, sum(sizes[p] for p in groups[name])) for name in groups}
    dealt = deal(weights, split.shares)
    elsewhere = {path for name in groups if dealt[name] != split.number for path in groups[name]}
    return Subset.where(items, lambda item: item.path not in elsewhere)


def _sizes(items: Sequence[Item], source: Source) -> dict[str, int]:
    survey, sizes = Survey(source), dict[str, int]()
    for batch in batched(items):
        survey.look_at([item for item in batch if item.size is None])
        sizes |= {
            i.path: disk_estimate(survey.completed(i) if i.size is None else i) for i in batch
        }
        survey.forget()
    survey.require_all()
    return sizes


def disk_estimate(item: Item) -> int:
    """An estimate of the disk that the item's result takes."""
    size = item.disk_size or 0
    if isinstance(item.sink, CutSamples) and item.sink.source_samples:
        return size * item.sink.samples // item.sink.source_samples
    return size
