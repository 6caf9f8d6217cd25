"""A folder that `stagein index` has catalogued: its files.parquet is a list of checksums."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from stagein.errors import ManifestError
from stagein.manifests import fields, lines
from stagein.manifests.context import ReadContext, names_at
from stagein.manifests.text import require_room
from stagein.model import STATE_FOLDER, Item, Manifest, SourceObject
from stagein.sources import Source
from stagein.spool import Spool, sorted_spool

CATALOGS = [f"{STATE_FOLDER}/catalog/files.{ending}" for ending in ("pq", "parquet")]  # by format
ADVICE = "`stagein index` writes it anew."
_COLUMNS = ["path", "bytes", "sha256", "verified_by"]
_ROWS_AT_ONCE = 4096


def parse(content: bytes, only_found: bool = False) -> Sequence[Item]:
    """Its files, and its links, which have no hash.

    `only_found` passes over what a sync has catalogued, which is no word of the source's own.
    """
    import pyarrow as pa  # slow to import
    import pyarrow.parquet as pq

    try:
        catalog = pq.ParquetFile(pa.BufferReader(content))
        require_room(entries=catalog.metadata.num_rows)
        batches = catalog.iter_batches(_ROWS_AT_ONCE, columns=_COLUMNS, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        rows = (row for row in rows if not only_found or row.get("verified_by") == "found")
        items = sorted_spool(_items(rows), attrgetter("path"))
    except (pa.ArrowException, OSError):
        raise ManifestError("it is no sound Parquet file") from None
    fields.require_distinct(item.path for item in items)
    return items


def _items(rows: Iterator[dict[str, Any]]) -> Iterator[Item]:
    for number, row in enumerate(rows, 1):
        where = f"row {number}"
        stored = SourceObject(path := fields.path(row.get("path"), where))
        if row.get("sha256") is not None:
            digests = (("sha256", fields.digest(row["sha256"], f"{where}: sha256")),)
            stored = SourceObject(path, fields.count(row.get("bytes"), f"{where}: bytes"), digests)
        yield Item(path, (stored,)).identified()


def read(items: Sequence[Item], source: Source, context: ReadContext) -> Manifest:
    """A link is staged as the file that it leads to, if it leads to one.

    Any other link stands for data that would be left out, and goes into the listing.
    """
    leads_to_file = names_at(source, [item.path for item in items if not item.is_hashed])
    others = Spool(i.objects[0] for i in items if not (i.is_hashed or i.path in leads_to_file))
    items = Spool(item for item in items if item.is_hashed or item.path in leads_to_file)
    if not items:
        raise ManifestError("it names no files")
    created = lines.created_of(items)
    return Manifest("checksums", context.host, created, items, context.data_urls, listing=others)
