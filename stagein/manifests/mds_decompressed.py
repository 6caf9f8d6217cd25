"""--decompress: compressed MDS shards among a manifest's files are staged raw."""

import logging
from contextlib import closing
from dataclasses import replace

from stagein.errors import ManifestError, UsageError, bullets
from stagein.formats.mds import entries as mds_entries
from stagein.formats.mds.names import MDS_CODECS, MDS_INDEX, is_mds_file
from stagein.formats.names import name_of
from stagein.formats.registry import fit, listed_in
from stagein.manifest_kinds import traits_of
from stagein.manifests import fields, mds
from stagein.manifests.source_indexes import indexes_above, read_indexes
from stagein.model import Copy, Item, Manifest
from stagein.sources import ReadPolicy, open_source

_log = logging.getLogger(__name__)


def decompressed(manifest: Manifest, policy: ReadPolicy) -> Manifest:
    """The manifest with raw shards in place of compressed ones, and indexes that say so.

    Each compressed shard is still proven by the manifest's hash. Its index gives its raw size.
    """
    if traits_of(manifest.kind).states_shards:
        return manifest
    items = {item.path: item for item in manifest.items}
    packed = {path for path, item in items.items() if _is_packed(item)}
    if not packed:
        _log.warning("--decompress finds no compressed MDS shard. It looks into no tarball.")
        return manifest
    above = [one for one in indexes_above(items.values(), packed) if name_of(one.path) == MDS_INDEX]
    with closing(open_source(manifest.data_urls, policy)) as source:
        indexes = read_indexes(source, above)
    indexes = {
        path: content
        for path, content in indexes.items()
        if any(packed.intersection(paths) for paths in listed_in(path, content))
    }
    for path, content in indexes.items():
        try:
            for number, entry in enumerate(mds_entries.entries_in(path, content)):
                _expand(mds.checked_entry(entry, f"shards[{number}]"), items)
        except ManifestError as error:
            raise ManifestError(f"--decompress cannot use {path}: {error}.") from None
        del items[path]
    if unlisted := sorted(packed & items.keys()):
        raise UsageError(
            f"--decompress needs the {MDS_INDEX} that gives each shard's raw size, and none lists "
            f"these. Run `stagein index` on the source, or stage it as it is:{bullets(unlisted)}"
        )
    fields.require_distinct([*items, *indexes])
    fitted = ((path, fit(path, text, items, lambda paths: True)) for path, text in indexes.items())
    return replace(
        manifest,
        items=tuple(sorted(items.values(), key=lambda item: item.path)),
        wants_indexes=True,
        fitted_indexes=tuple((path, content) for path, content in fitted if content),
    )


def _is_packed(item: Item) -> bool:
    is_compressed = item.path.rpartition(".")[2] in MDS_CODECS
    return is_compressed and is_mds_file(item.path) and isinstance(item.sink, Copy)


def _expand(entry: mds_entries.Entry, items: dict[str, Item]) -> None:
    """Where the source has both forms, the raw one is taken."""
    for role, info in mds_entries.infos_of(entry).items():
        if role.startswith("zip") and (item := items.pop(info["basename"], None)):
            raw = entry[role.replace("zip", "raw")]
            sink = mds.decompression(entry, raw)
            items.setdefault(raw["basename"], replace(item, path=raw["basename"], sink=sink))
