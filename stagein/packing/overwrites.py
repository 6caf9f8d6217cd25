"""What only --overwrite allows: replacing others' objects, an unseen version or other data."""

from collections.abc import Iterable

from stagein.disk_dict import DiskDict
from stagein.errors import DestinationError, bullets
from stagein.packing.contents import Contents
from stagein.packing.layout import MANIFEST
from stagein.packing.log import PackLog
from stagein.packing.manifest import PackManifest
from stagein.packing.options import PackOptions
from stagein.packing.stock import Stock
from stagein.paths import printable
from stagein.spool import Spool, sorted_spool


def require_own(url: str, previous: PackManifest, stock: Stock, missing: Iterable[str]) -> None:
    foreign = [MANIFEST] if previous.content is not None and not previous.is_packed else []
    foreign += (name for name in missing if name in stock.tags and name not in stock.spares)
    if foreign:
        raise in_the_way(url, foreign)


def in_the_way(url: str, names: Iterable[str]) -> DestinationError:
    return DestinationError(
        f"{url} holds objects that `stagein pack` did not write. "
        f"Choose another OUT, or replace them with --overwrite:{bullets(names)}"
    )


def another_data_set(url: str, contents: Contents) -> DestinationError:
    return DestinationError(
        f"{printable(str(contents.root))} has no path in common with the data in {url}, all of "
        "which this pack would drop. Check DIR and OUT. To replace that data, add --overwrite."
    )


def note_seen(log: PackLog, *manifests: PackManifest) -> None:
    """Two are noted while one replaces the other, since a kill may leave either."""
    log.note({"seen": " ".join(manifest.label for manifest in manifests)})


def require_seen(
    url: str, previous: PackManifest, log: PackLog, contents: Contents, options: PackOptions
) -> None:
    """Raises if this machine knows an earlier version of OUT, and not the present one."""
    if not previous.items:
        return
    host, created = (previous.document.get(key) for key in ("host", "created"))
    origin, is_seen = contents.origin, has_seen(previous, log)
    if origin and (origin.host, origin.created) == (host, created):
        return
    is_from_out = origin and origin.source.removesuffix(MANIFEST).rstrip("/") == url.rstrip("/")
    # A staged folder is its old version, unless someone has gone on working in it.
    if is_seen is False or (is_from_out and not (is_seen and options.ignore_receipt)):
        since = (
            "this folder was staged from it" if is_from_out else "this machine last packed to it"
        )
        raise DestinationError(
            f"{url} has changed since {since}: it now holds what {host} packed at {created}. "
            "Bring those changes into the folder first. Then, or to undo them, add --overwrite."
        )


def has_seen(manifest: PackManifest, log: PackLog) -> bool | None:
    """None if the log knows of no version."""
    if manifest.label in log.notes.get("seen", "").split():
        return True
    # The first release logs only its objects.
    logged = DiskDict(
        (entry.stored, entry.sha256) for entry in log.objects.values() if entry.sha256
    )
    stated = sorted_spool((name, sha256) for name, (_, sha256) in manifest.parts())
    if stated == Spool(logged.sorted_items()):
        return True
    return False if logged or "seen" in log.notes else None
