"""A Hub repository with no manifest: its listing is one, hashes included."""

from stagein.errors import ManifestError
from stagein.manifests import fields
from stagein.manifests.context import ReadContext
from stagein.model import Item, Manifest, SourceObject
from stagein.sources.base import Source


def read(repository: Source, context: ReadContext) -> Manifest:
    items = tuple(
        # Without its tag, so that a mirror of the repository can serve it too.
        Item(
            fields.path(found.name, "a file"),
            (SourceObject(found.name, found.size, found.digests),),
        )
        for found in repository.list(recursive=True) or ()
    )
    if not items:
        raise ManifestError("it holds no files")
    return Manifest("hub", context.host, context.created, items, context.data_urls)
