"""From SOURCE and the options to the items that they mean."""

from stagein.errors import UsageError
from stagein.manifests.folder import read_folder
from stagein.manifests.locate import load
from stagein.model import Manifest
from stagein.staging.job import SyncOptions, source_url


def read_source(source: str, options: SyncOptions, alone: bool = False) -> Manifest:
    """The whole manifest. With `alone`, nothing that it names is looked at."""
    manifest = _as_given(source, options, alone)
    if options.decompress:
        from stagein.manifests.mds_decompressed import decompressed

        manifest = decompressed(manifest, options.read_policy())
    if options.extract:
        from stagein.manifests.archives import with_extraction  # zipfile is slow to import

        manifest = with_extraction(manifest, options.extract, options.read_policy(), alone)
    return manifest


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
