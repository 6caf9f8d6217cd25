"""Receipts store identities. If one of these changes, every node fetches its data again."""

import pytest

from stagein.model import CutSamples, Decompress, Item, SourceObject, Untar

SHA256 = (("sha256", "ab" * 32),)
PARTS = SourceObject("a.0", 5, SHA256), SourceObject("a.1", 5, SHA256)
RELEASED = {
    "24bc4749940e555400ccaea511f1236b": Item("a.bin", (SourceObject("a.bin", 5, SHA256),)),
    "e31f834debeee3ed82d3dc12ff8120e3": Item("a.bin", PARTS, joined_sha256="cd" * 32),
    "96f5ef4c4d761d69a1c387c0639dc5b5": Item(
        "a.bin", (SourceObject("a.bin", 5, (("git-sha1", "ef" * 20),)),)
    ),
    "3d9572e97acfd6161782b9d15dee2598": Item("a.bin", (SourceObject("a.bin", 5, tag="etag"),)),
    "f628cb4097c75ea53547e7a7cf3d0f6f": Item(
        "t.tar", (SourceObject("t.tar", 5, SHA256),), Untar("to", "top")
    ),
    "416ea275cf8fdd8ddce7a9a2ab981224": Item(
        "s.mds",
        (SourceObject("s.mds.zstd", 5, tag="etag"),),
        Decompress("zstd", 9, (("xxh64", "01" * 8),)),
    ),
    "7dc7b42ab5cbec3f8054bf8e308910bd": Item(
        "w.tar", (SourceObject("w.tar", 5, tag="etag"),), CutSamples(3, 7)
    ),
}


@pytest.mark.parametrize(("identity", "item"), RELEASED.items())
def test_an_item_keeps_its_released_identity(identity, item):
    assert item.identity == identity
