"""From SOURCE and the options to the items that they mean."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from stagein.destination.layout import Destination
from stagein.destination.part import Part
from stagein.errors import UsageError
from stagein.manifest_kinds import traits_of
from stagein.manifests.beside import Place, look_beside
from stagein.manifests.folder import read_folder, require_unchanged
from stagein.manifests.listed_hashes import with_listed_hashes
from stagein.manifests.lists import is_fallback
from stagein.manifests.locate import digest_of, locate
from stagein.manifests.unlisted import require_nothing_left_out
from stagein.model import Item, Manifest
from stagein.paths import matches
from stagein.shards.files import Tolerated
from stagein.sources import redact
from stagein.spool import Keys
from stagein.staging.job import Job, SyncOptions, source_url
from stagein.staging.selection import is_chosen
from stagein.staging.staged_source import is_at, origin_in, original_of, with_staged_folders


def read_source(
    source: str,
    options: SyncOptions,
    alone: bool = False,
    destination: Destination | None = None,
    is_repair: bool = False,
) -> Manifest:
    """The whole manifest. With `alone`, nothing that it names is looked at.

    A repair wants the version that is staged, whatever has come to lie beside its manifest since.
    """

    def read(options: SyncOptions) -> Manifest:
        given, place = _as_given(source, options, alone)
        manifest, staged = _with_options(given, options, alone), origin_in(destination)
        if not place:
            return manifest
        if is_repair and staged and staged.manifest_digest == digest_of(manifest):
            return manifest
        is_used = partial(_is_wanted, only=(), exclude=options.exclude)
        beside = look_beside(given, place, options.read_policy(), is_used, alone)
        # The plan refuses a list that stands in for a lost manifest, with better advice.
        is_refused = staged and is_fallback(given.kind, redact(source_url(source)), staged)
        # Staged in place, the folder also holds what was unpacked there.
        if not (is_repair or is_refused or is_at(place.folder_url, destination)):
            is_wanted = partial(_is_wanted, only=options.only, exclude=options.exclude)
            require_nothing_left_out(given, place, beside, is_wanted)
        manifest = replace(manifest, listing=beside.files)
        return with_listed_hashes(manifest, beside, partial(is_chosen, options=options))

    return with_staged_folders(source, options, destination, read)


def _is_wanted(path: str, only: Sequence[str], exclude: Sequence[str]) -> bool:
    return (not only or matches(path, only)) and not (exclude and matches(path, exclude))


def _tolerating_damage(item: Item) -> Item:
    return replace(item, shard=Tolerated(**vars(item.shard))) if item.shard else item


def _with_options(manifest: Manifest, options: SyncOptions, alone: bool) -> Manifest:
    if options.allow_damage and traits_of(manifest.kind).orders_shards:
        manifest = replace(manifest, items=tuple(map(_tolerating_damage, manifest.items)))
    if options.decompress:
        from stagein.manifests.mds_decompressed import decompressed

        manifest = decompressed(manifest, options.read_policy())
    if options.extract:
        from stagein.manifests.archives import with_extraction  # zipfile is slow to import

        chosen = partial(is_chosen, options=options)
        manifest = with_extraction(
            manifest, options.extract, options.read_policy(), alone, chosen, options.allow_damage
        )
    return manifest


def require_same_listing(job: Job, manifest: Manifest, part: Part) -> None:
    """Raises if a folder without a manifest has changed since, in names that the globs choose."""
    if not traits_of(manifest.kind).is_listing or original_of(manifest):
        return
    staged = cache(lambda: Keys(stored.name for item in manifest.items for stored in item.objects))

    def counts(name: str) -> bool:
        return name in staged() or _is_wanted(name, part.only, part.exclude)

    require_unchanged(job.source, job.options.read_policy(), manifest, counts)


def _as_given(source: str, options: SyncOptions, alone: bool) -> tuple[Manifest, Place | None]:
    mirrors = [source_url(url) for url in options.mirrors]
    if options.no_manifest:
        if mirrors:
            raise UsageError(
                "--from needs a manifest, since nothing else shows that a mirror has the same "
                "files. Write one with `stagein manifest`, or give the mirror as SOURCE."
            )
        folder = read_folder(
            source_url(source), options.read_policy(), options.only, options.exclude
        )
        return folder, Place(folder.data_urls[0], (), is_source=False)
    return locate(
        source_url(source), options.read_policy(), mirrors, options.keep_compressed, alone
    )
