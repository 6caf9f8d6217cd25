"""A folder that `stagein index` has catalogued: its files.parquet is a list of checksums."""

from stagein.errors import ManifestError
from stagein.manifests import fields, lines
from stagein.manifests.context import ReadContext, names_at
from stagein.manifests.text import MAX_VALUES
from stagein.model import STATE_FOLDER, Item, Manifest, SourceObject
from stagein.sources import Source

CATALOG = f"{STATE_FOLDER}/catalog/files.parquet"
ADVICE = "`stagein index` writes it anew."


def parse(content: bytes) -> list[Item]:
    """Its files, and its links, which have no hash."""
    import pyarrow as pa  # slow to import
    import pyarrow.parquet as pq

    try:
        catalog = pq.ParquetFile(pa.BufferReader(content))
        if catalog.metadata.num_rows > MAX_VALUES:
            raise ManifestError(f"it names over {MAX_VALUES:,} files")
        rows = catalog.read(["path", "bytes", "sha256"], use_threads=False).to_pylist()
    except (pa.ArrowException, OSError):
        raise ManifestError("it is no sound Parquet file") from None
    items = []
    for number, row in enumerate(rows, 1):
        where = f"row {number}"
        stored = SourceObject(path := fields.path(row.get("path"), where))
        if row.get("sha256") is not None:
            digests = (("sha256", fields.digest(row["sha256"], f"{where}: sha256")),)
            stored = SourceObject(path, fields.count(row.get("bytes"), f"{where}: bytes"), digests)
        items.append(Item(path, (stored,)))
    fields.require_distinct(item.path for item in items)
    return sorted(items, key=lambda item: item.path)


def read(items: list[Item], source: Source, context: ReadContext) -> Manifest:
    """A link is staged as the file that it leads to, if it leads to one."""
    leads_to_file = names_at(source, [item.path for item in items if not item.is_hashed])
    items = [item for item in items if item.is_hashed or item.path in leads_to_file]
    if not items:
        raise ManifestError("it names no files")
    created = lines.created_of(items)
    return Manifest("checksums", context.host, created, tuple(items), context.data_urls)
