"""The parsers that the project wrote, each with valid inputs to start mutating from."""

import contextlib
import io
import json
import random
import struct
import tarfile

from stagein.archive import tar
from stagein.errors import StageinError
from stagein.formats import tokens
from stagein.formats.mds import scanning as mds
from stagein.manifests import kinds, lists, text
from stagein.manifests.context import ReadContext
from stagein.manifests.locate import digest_of
from tests.support.make_shards import mds_shard
from tests.support.make_transfer import doc_lengths_npy
from tests.support.trees import MANIFESTS

BLOCK = 512


def parse_or_refuse(parse, data):
    with contextlib.suppress(StageinError):
        parse(data)


def manifest(data):
    digest_of(kinds.read(text.read([data]), ReadContext("/source", "host", "")))


def manifest_seeds():
    for file in sorted(MANIFESTS.glob("*.json")):
        document = json.loads(file.read_text())
        if shards := document.get("shards"):
            document["shards"] = shards[:2]
        if "num_pairs" in document:
            pairs = sum(shard["pairs"] for shard in document["shards"])
            groups = {"sa": {"shards": 2, "pairs": pairs}}
            document |= {"num_shards": 2, "num_pairs": pairs, "groups": groups}
        yield json.dumps(document).encode()
    shards = [{"url": url, "nsamples": 1, "filesize": 2} for url in ("a/b.tar", "s3://c/d.tar")]
    yield json.dumps({"wids_version": 1, "shardlist": shards}).encode()


def a_list(data):
    read = lists.reader_for(iter([data]), "list")
    digest_of(read(ReadContext("https://host.invalid", "host", "")))


def list_seeds():
    md5 = b"0f" * 16
    yield b"%b  a\n\\%b *b/c\\n\nMD5 (d) = %b\n" % (md5, md5, md5)
    yield b"http://u:p@h:1/a?q\ts3://b/c\n out=d\n checksum=md5=%b\nhf://o/r/{a,b}/{0..2}\n" % md5


def tar_headers(data):
    """With checksums put right, or no mutation would get past the first check."""
    mended = bytearray(data)
    for start in range(0, len(data) - BLOCK + 1, BLOCK):
        if mended[start + 257 : start + 262] == b"ustar":
            mended[start + 148 : start + 156] = b" " * 8
            mended[start + 148 : start + 155] = b"%06o\0" % sum(mended[start : start + BLOCK])
    with contextlib.suppress(StageinError):
        list(tar.scan(bytes(mended), "fuzzed"))
    stream = tar.TarStream(iter([mended[:700], mended[700:]]), "fuzzed")
    for _ in stream:
        list(stream.data())


def tar_seeds():
    sparse = {"GNU.sparse.map": "0,1,9,2", "GNU.sparse.size": "20", "GNU.sparse.numblocks": "2"}
    for form, records in (
        (tarfile.GNU_FORMAT, {}),
        (tarfile.PAX_FORMAT, {}),
        (tarfile.PAX_FORMAT, sparse),
    ):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=form) as archive:
            info = tarfile.TarInfo("long/" * 30 + "name.txt")
            info.size, info.mtime, info.pax_headers = 3, 1.5, records
            archive.addfile(info, io.BytesIO(b"abc"))
        yield buffer.getvalue()[: 6 * BLOCK]


def mds_seeds():
    entry = json.loads((MANIFESTS / "mds-index.json").read_text())["shards"][0]
    sample = struct.pack("<II", 2, 11) + b"id" + struct.pack("<BH2I", 1 << 2 | 1, 2, 7, 8)
    yield mds_shard(entry, [sample] * 3)


PARSERS = {
    "manifest": (manifest, manifest_seeds),
    "list": (a_list, list_seeds),
    "tar": (tar_headers, tar_seeds),
    "mds": (lambda data: mds.scan_raw(data, "fuzzed"), mds_seeds),
    "npy": (
        lambda data: list(tokens.read_lengths(io.BytesIO(data), "fuzzed")),
        lambda: [doc_lengths_npy(random.Random(0), 5000)],
    ),
}
