"""From SOURCE and the options to the items that they mean."""

from functools import cache, partial

from stagein.destination.layout import Destination
from stagein.destination.part import Part
from stagein.errors import UsageError
from stagein.manifests.folder import read_folder, require_unchanged
from stagein.manifests.locate import load
from stagein.model import Manifest
from stagein.paths import matches
from stagein.spool import Keys
from stagein.staging.job import Job, SyncOptions, source_url
from stagein.staging.selection import is_chosen
from stagein.staging.staged_source import original_of, with_staged_folders


def read_source(
    source: str, options: SyncOptions, alone: bool = False, destination: Destination | None = None
) -> Manifest:
    """The whole manifest. With `alone`, nothing that it names is looked at."""
    read = partial(_read_origin, source, alone=alone)
    return with_staged_folders(source, options, destination, read)


def _read_origin(source: str, options: SyncOptions, alone: bool) -> Manifest:
    manifest = _as_given(source, options, alone)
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
    if manifest.kind != "folder" or original_of(manifest):
        return
    staged = cache(lambda: Keys(stored.name for item in manifest.items for stored in item.objects))

    def counts(name: str) -> bool:
        is_chosen = not part.only or matches(name, part.only)
        return name in staged() or (is_chosen and not matches(name, part.exclude))

    require_unchanged(job.source, job.options.read_policy(), manifest, counts)


def _as_given(source: str, options: SyncOptions, alone: bool) -> Manifest:
    mirrors = [source_url(url) for url in options.mirrors]
    if options.no_manifest:
        if mirrors:
            raise UsageError(
                "--from needs a manifest, since nothing else shows that a mirror has the same "
                "files. Write one with `stagein manifest`, or give the mirror as SOURCE."
            )
        return read_folder(source_url(source), options.read_policy())
    return load(source_url(source), options.read_policy(), mirrors, options.keep_compressed, alone)
