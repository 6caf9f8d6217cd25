"""A staged folder, on a disk or behind a share, as SOURCE and as --from."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from stagein.destination.layout import Destination
from stagein.destination.part import Part
from stagein.destination.receipt import Origin, Receipt, read_receipt
from stagein.errors import (
    DataError,
    DestinationError,
    ManifestError,
    SourceError,
    UsageError,
    bullets,
)
from stagein.formats.registry import is_index
from stagein.manifest_kinds import traits_of
from stagein.manifests.locate import USUAL_NAMES, digest_of
from stagein.model import Item, Manifest, Untar
from stagein.peers.peer import is_staged
from stagein.peers.staged import Holding, StagedItem, StagedManifest, read_holding
from stagein.shards.files import UNCATALOGUED
from stagein.sources import ReadPolicy, redact
from stagein.sources.failures import Denied
from stagein.sources.redaction import host_label
from stagein.sources.urls import LOCAL, protocol_of
from stagein.spool import Index, Keys, Spool
from stagein.staging.job import SyncOptions, source_url
from stagein.staging.proofs import UNPROVEN

_AS_MIRROR = "Give its manifest as SOURCE, and this folder with --from."
_log = logging.getLogger(__name__)


def with_staged_folders(
    source: str,
    options: SyncOptions,
    destination: Destination | None,
    read: Callable[[SyncOptions], Manifest],
) -> Manifest:
    """Reads a staged SOURCE by its records, and any other with `read`, given the plain mirrors."""
    policy, source = options.read_policy(), source_url(source)
    mirrors = [source_url(url) for url in options.mirrors]
    folders = [url for url in mirrors if not is_at(url, destination) and is_staged(url, policy)]
    plain = tuple(url for url in mirrors if url not in folders)
    is_staged_source = not options.no_manifest and is_staged(source, policy)
    if is_staged_source and not _is_read_by_its_manifest(source, options, destination):
        holding = read_holding(source, policy)
        if holding.is_of(destination):
            raise UsageError(
                f"{redact(source)} is both SOURCE and DEST. Give the place that it came from."
            )
        if plain:
            raise UsageError(
                f"{redact(source)} is a staged folder, so --from must name other staged "
                f"folders, and {redact(plain[0])} is none. Give the manifest as SOURCE."
            )
        return _copy_of(source, holding, options, list(_holdings(folders, policy, destination)))
    try:
        manifest = read(replace(options, mirrors=plain))
    except (SourceError, ManifestError):  # one that does not name its files needs a listing
        if not (on_disk := tuple(url for url in folders if protocol_of(url) == LOCAL)):
            raise
        manifest = read(replace(options, mirrors=plain + on_disk))
    holdings = _holdings(folders, policy, destination)
    return _with_mirrors(manifest, holdings, options) if holdings else manifest


def manifest_digest(manifest: Manifest) -> str:
    return manifest.digest if isinstance(manifest, StagedManifest) else digest_of(manifest)


def original_of(manifest: Manifest) -> Receipt | None:
    """The receipt of the staged folder that is SOURCE, if one is."""
    return manifest.receipt if isinstance(manifest, StagedManifest) else None


def at_origin(manifest: Manifest, items: Sequence[Item]) -> list[Item]:
    """Those that the origin must have, since no staged folder that was named does."""
    offered = manifest.offered if isinstance(manifest, StagedManifest) else frozenset()
    return [item for item in items if item.identity not in offered]


def is_at(url: str, destination: Destination | None) -> bool:
    return protocol_of(url) == LOCAL and Destination.at(url) == destination


def _holdings(
    folders: Sequence[str], policy: ReadPolicy, destination: Destination | None
) -> dict[str, Holding | None]:
    """What each mirror holds, or None for one that may answer later.

    A share of DEST is left out, since the run would wait there for its own pieces.
    """
    holdings: dict[str, Holding | None] = {}
    for url in folders:
        try:
            if not (holding := read_holding(url, policy)).is_of(destination):
                holdings[url] = holding
        except SourceError as error:
            _log.warning("A mirror failed: %s", error)
            if not isinstance(error, Denied):
                holdings[url] = None
    return holdings


def _is_read_by_its_manifest(
    url: str, options: SyncOptions, destination: Destination | None
) -> bool:
    """Whether a staged folder that also holds a manifest is an origin of its own.

    It is if it was staged in place from that manifest, or if the destination was staged from it.
    An MDS folder also is for a part or another form of its shards, which need a new index.json.
    """
    if protocol_of(url) != LOCAL:
        return False
    folder = Destination.at(url)
    own, last = (origin_in(each) for each in (folder, destination))
    is_in_place = (
        own is not None
        and protocol_of(own.source) == LOCAL
        and Destination.at(own.source).root.is_relative_to(folder.root)
    )
    if folder == destination and (is_in_place or not own):  # by a list too
        return True
    if not any(os.path.isfile(f"{url}/{name}") for name in USUAL_NAMES):
        return False
    if not own:
        return not folder.journal.exists()
    if is_in_place:
        return True
    if last and last.host != own.host and (last.host == host_label(url) or last.source == url):
        return True
    is_other_form = own.keep_compressed and options.decompress
    has_manifest = traits_of(own.kind).is_staged_too and not own.part
    return has_manifest and bool(_part(options) or options.first or is_other_form)


def origin_in(destination: Destination | None) -> Origin | None:
    with suppress(OSError, DestinationError):
        return receipt.origin if (receipt := destination and read_receipt(destination)) else None
    return None


def _part(options: SyncOptions) -> Part:
    return Part.of(options.only, options.exclude, options.split)


def _copy_of(
    url: str, holding: Holding, options: SyncOptions, mirrors: Sequence[str]
) -> StagedManifest:
    receipt, shown = holding.receipt, redact(url)
    if holding.problems or not receipt:
        raise SourceError(
            f"{shown} is not ready, so it cannot be copied. Run `stagein sync` on it first."
            + bullets(holding.problems)
        )
    origin, items = receipt.origin, holding.items
    if origin.part:
        raise SourceError(
            f"{shown} holds only a part, staged with {origin.part.flags}. {_AS_MIRROR}"
        )
    damage = [warning for warning in receipt.warnings if warning.endswith(UNCATALOGUED)]
    if damage and not options.allow_damage:
        raise DataError(
            f"{shown} holds damaged shards. Mend its source, or add --allow-damage:"
            + bullets(damage)
        )
    _require_usable(options, url, origin, items)
    return StagedManifest(
        *(origin.kind, origin.host, origin.created, items, (url,)),
        samples=receipt.samples if receipt.shards else None,
        folders=(url, *mirrors),
        offered=Keys(item.identity for item in items),
        digest=origin.manifest_digest,
        receipt=receipt,
    )


def _require_usable(
    options: SyncOptions, url: str, origin: Origin, items: Sequence[StagedItem]
) -> None:
    """Raises for options that need more than the records have."""
    shown, has_indexes = redact(url), any(is_index(item.path) for item in items)
    if set(options.extract) - set(origin.extract) or options.decompress > origin.decompress:
        raise UsageError(
            f"{shown} is a staged folder, which is copied as it is. To unpack its files, add "
            "--no-manifest."
        )
    states_shards = traits_of(origin.kind).states_shards
    needs_manifest = states_shards or (has_indexes and protocol_of(url) != LOCAL)
    if (_part(options) or options.first) and needs_manifest:
        raise UsageError(f"A part of {shown} needs indexes of its own. {_AS_MIRROR}")
    asked = items if options.require_hashes else ()
    if unproven := Spool(i.path for i in asked if i.header.verified_by.startswith(UNPROVEN)):
        raise DataError(
            f"No hash of its origin has proven these items of {shown}, and --require-hashes "
            f"refuses those:{bullets(unproven)}"
        )


def _with_mirrors(
    manifest: Manifest, folders: Mapping[str, Holding | None], options: SyncOptions
) -> Manifest:
    digest, identities, same = digest_of(manifest), Spool[str](), list[Holding]()
    for url, holding in reversed([*folders.items()]):
        if not holding:
            continue
        identities.extend(holding.coming)
        origin = holding.receipt and holding.receipt.origin
        if holding.problems:
            _log.warning("%s is not ready: %s", redact(url), holding.problems[0])
            continue
        identities.extend(item.identity for item in holding.items)
        if origin and (origin.manifest_digest, origin.created) == (digest, manifest.created):
            same.insert(0, holding)
        if origin and origin.part and origin.part != _part(options):
            _log.warning("%s holds only a part, staged with %s.", redact(url), origin.part.flags)

    offered = Keys(identities)
    copies = Index(Spool(item for each in same for item in each.items), lambda item: item.path)
    items = Spool(_as_staged(item, copies.get(item.path)) for item in manifest.items)
    places = manifest.data_urls
    if any(item.identity not in offered for item in items):  # they may be there under their names
        places += tuple(url for url in folders if protocol_of(url) == LOCAL and url not in places)
    stated: dict[str, Any] = {each.name: getattr(manifest, each.name) for each in fields(manifest)}
    stated |= {"items": items, "data_urls": places}
    return StagedManifest(**stated, folders=tuple(folders), offered=offered, digest=digest)


def _as_staged(item: Item, copy: StagedItem | None) -> Item:
    """An item with no hash goes by the origin's tags, which only the staged folder may know."""
    if item.is_identifiable or not copy:
        return item
    sink = item.sink if isinstance(item.sink, Untar) else copy.sink
    return replace(copy, sink=sink, shard=item.shard)
