"""A folder as it is: its listing stands for a manifest."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import chain, groupby
from operator import attrgetter

from stagein.errors import ManifestError, SourceChanged, SourceError, bullets
from stagein.manifests import fields, gaps, patterns
from stagein.manifests.context import host_of
from stagein.manifests.created import created_from
from stagein.model import STATE_FOLDER, Item, Manifest, SourceObject
from stagein.paths import printable
from stagein.sources import ReadPolicy, Source, open_source, redact, split_url
from stagein.sources.local import Gap, LocalSource
from stagein.sources.local_tags import is_same_version
from stagein.sources.urls import WEB, protocol_of
from stagein.spool import Keys, Spool, Subset, json_list, sorted_spool

MAX_FILES = 5_000_000
_HADOOP_MARKER = "_$folder$"


def read_folder(
    url: str, policy: ReadPolicy, only: Sequence[str] = (), exclude: Sequence[str] = ()
) -> Manifest:
    """All the files under `url`, or the one file that it names. `created` is their digest.

    It raises for a name whose data is not there, unless the globs leave that out.
    """
    source, listed, absent = _listing(url, policy)
    if len(listed) > MAX_FILES:
        raise ManifestError(
            f"{redact(url)} holds {len(listed):,} files, and the limit is {MAX_FILES:,}. "
            "Stage its subfolders one by one."
        )
    absent.extend(gaps.dvc_gaps(listed))
    if not (policy.allow_damage and listed):
        gaps.require_none_wanted(redact(url), absent, only, exclude)
    if not listed:
        raise _no_file_under(url)
    runs = source.is_executable if isinstance(source, LocalSource) else lambda name: False
    try:
        items = Spool(
            Item(
                fields.path(stored.name, "a file"), (stored,), executable=runs(stored.name)
            ).identified()
            for stored in listed
        )
        fields.require_distinct(item.path for item in items)
    except ManifestError as error:
        raise ManifestError(
            f"Cannot stage {redact(url)} as it is: {error}. Rename that at the source. "
            "Nothing was changed."
        ) from None
    created = created_from(json_list((stored.name, stored.size, stored.tag) for stored in listed))
    host = host_of(url, source)
    if excluded := Spool(
        SourceObject(gap.name) for gap in absent if gaps.is_excluded(gap, exclude)
    ):
        listed = Spool(chain(listed, excluded))  # so that their globs are known to match something
    return Manifest("folder", host, created, items, (source.pinned_url,), listing=listed)


def require_unchanged(
    url: str, policy: ReadPolicy, manifest: Manifest, counts: Callable[[str], bool] = bool
) -> None:
    """Lists the folder again, and raises if a name that `counts` differs from `manifest`."""
    before = manifest.listing
    if all(stored.digests for stored in before):  # a commit of a repository
        return
    if (now := _listing(url, policy)[1]) == before:
        return
    before = Subset.where(before, lambda stored: stored.size is not None)
    was_there, name_of = Keys(stored.name for stored in before), attrgetter("name")
    changes = Spool[str]()
    for name, group in groupby(sorted_spool(chain(before, now), name_of), name_of):
        one, *other = group
        if not (other and is_unchanged(one, other[0])) and counts(name):
            what = "replaced" if other else "removed" if name in was_there else "added"
            changes.append(f"{printable(name)}: {what}")
    if changes:
        raise changed_meanwhile(url, changes)


def is_unchanged(before: SourceObject, now: SourceObject) -> bool:
    is_same_data = (before.size, before.digests) == (now.size, now.digests)
    return is_same_data and is_same_version(before.tag, now.tag)


def changed_meanwhile(url: str, changes: Iterable[str]) -> SourceChanged:
    return SourceChanged(
        f"{redact(url)} changed while it was being read. Wait for the upload to end, and run "
        f"the same command again:{bullets(changes)}"
    )


def _listing(url: str, policy: ReadPolicy) -> tuple[Source, Sequence[SourceObject], Spool[Gap]]:
    """The closed source that the names are relative to, its files, and its gaps."""
    absent = Spool[Gap]()

    def note(gap: Gap) -> None:
        if f"/{STATE_FOLDER}/" not in f"/{gap.name}/":
            absent.append(gap)

    with closing(open_source([url], policy)) as source:
        listed = (
            source.list_noting(note)
            if isinstance(source, LocalSource)
            else source.list(recursive=True)
        )
        if (files := Spool(_files_among(listed or ()))) or absent:
            return source, files, absent
    parent, name = split_url(url)
    if name and not listed:
        with closing(open_source([parent], policy)) as source:
            if files := Spool(_files_among([*source.stat([name]).values()])):
                return source, files, absent
    if listed is not None:
        raise _no_file_under(url)
    advice = (
        "A web server never can be. Give the URL of a checksum list or a list of URLs, or a "
        "pattern such as train-{000..146}.tar, without --no-manifest"
        if protocol_of(url) in WEB
        else "Allow listing, as by s3:ListBucket, or give a checksum list or a manifest"
    )
    raise SourceError(f"{redact(url)} cannot be listed. {advice}.")


def _no_file_under(url: str) -> SourceError:
    return SourceError(
        f"There is no file under {redact(url)}. {_advice_on(url)}. Nothing was changed."
    )


def _advice_on(url: str) -> str:
    if patterns.is_pattern(url):
        return "For a pattern, leave out --no-manifest"
    if "*" in url:
        return "SOURCE is no glob: give its folder, and the glob with --only"
    return "Check the path"


def _files_among(listed: Sequence[SourceObject]) -> Iterator[SourceObject]:
    """Leaves out stagein's own state, and the empty objects by which tools mark a folder."""
    folders = cache(lambda: Keys(_folders_of(listed)))
    for stored in listed:
        name = stored.name
        is_marker = not stored.size and (name in folders() or name.endswith(_HADOOP_MARKER))
        if not is_marker and f"/{STATE_FOLDER}/" not in f"/{name}":
            yield SourceObject(name, stored.size, stored.digests, stored.tag, is_listed=True)


def _folders_of(listed: Iterable[SourceObject]) -> Iterator[str]:
    for parent, _ in groupby(stored.name.rpartition("/")[0] for stored in listed):
        folder = parent
        while folder:
            yield folder
            folder = folder.rpartition("/")[0]
