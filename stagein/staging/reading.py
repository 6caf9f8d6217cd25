"""From SOURCE and the options to the items that they mean."""

from stagein.manifests.locate import load
from stagein.model import Manifest
from stagein.staging.job import SyncOptions, source_url


def read_source(source: str, options: SyncOptions, alone: bool = False) -> Manifest:
    """The whole manifest. With `alone`, nothing that it names is looked at."""
    mirrors = [source_url(url) for url in options.mirrors]
    return load(source_url(source), options.read_policy(), mirrors, options.keep_compressed, alone)
