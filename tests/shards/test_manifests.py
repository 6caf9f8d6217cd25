"""Shard manifests that contradict themselves."""

import json

import pytest

from stagein.errors import ManifestError
from stagein.manifests import kinds
from stagein.manifests.context import ReadContext
from tests.support.trees import MANIFESTS

MDS, SUBSET, DATACOMP = "mds-index", "webdataset-subset", "datacomp-merged_info"


def read_with(name, place, value):
    text = (MANIFESTS / f"{name}.json").read_text()
    inner = document = json.loads(text[text.index("{") :])
    *steps, last = (int(step) if step.isdigit() else step for step in place.split("."))
    for step in steps:
        inner = inner[step]
    inner[last] = inner[last] | value if isinstance(value, dict) else value
    return kinds.read(document, ReadContext("/source", "host", "created"))


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        (MDS, "shards", [], "has no shards"),
        (MDS, "version", 1, "version is 1"),
        (MDS, "shards.1.raw_data.basename", "../a.mds", "leaves the destination"),
        (MDS, "shards.1.raw_data.basename", "index.json", "two entries"),
        (MDS, "shards.1.raw_data.bytes", 1 << 32, "under 4 GiB"),
        (MDS, "shards.1.raw_data.hashes", {"crc": "00"}, "'crc'"),
        (MDS, "shards.1.zip_data.hashes", {"md5": "00"}, "32 hex digits"),
        (MDS, "shards.1.zip_data", None, r"shards\[1\].zip_data is missing"),
        (MDS, "shards.1.compression", "lz4", "'lz4'"),
        (MDS, "shards.1.column_sizes", [None], "differ in length"),
        (SUBSET, "num_pairs", 999_999, "999,999, but its shards add up to 1,000,000"),
        (SUBSET, "num_shards", 97, "97, but its shards add up to 98"),
        (SUBSET, "groups.sa.pairs", 1, "groups.sa.pairs is 1, but .* 402,626"),
        (SUBSET, "shards.1.file", "sa_000000.tar", "two entries"),
        (SUBSET, "shards.0.source_file", "webdataset_JDB_300.tar", "in dropped_source_shards"),
        (SUBSET, "shards.97.source_pairs", 5, "8,469 pairs, but its source has 5"),
        (SUBSET, "shards.0.mode", "half", "full or partial"),
        (SUBSET, "source_repo", "../x", "source_repo"),
        (DATACOMP, "total_examples", 5, "5, but shards_info adds up to 12,800,000"),
        (DATACOMP, "shards_info.0.end_index", 7_000_000, "1,000,000, but .* 1,000,001"),
        (DATACOMP, "shards_info.0", {"start_index": 6_000_001, "samples": 999_999}, "a gap"),
        (DATACOMP, "shards_info.0", {"start_index": 5_999_999, "samples": 1_000_001}, "an overlap"),
        (
            DATACOMP,
            "shards_info.0.metadata_dir",
            "datacomp_metadata/shard_2/metadata",
            "two entries",
        ),
    ],
)
def test_the_error_names_the_entry(name, place, value, message):
    with pytest.raises(ManifestError, match=message):
        read_with(name, place, value)
