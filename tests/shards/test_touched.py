"""Shards that were decompressed or cut, and their indexes, after a `touch` against a purge."""

import pytest

from tests.staging.test_purges import touch_all

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["mds", "webdataset"])
def test_they_are_proven_from_disk(stagein, generated, sync, dest, kind):
    made = generated(kind)
    source = [made.source] if kind == "mds" else [made.source / "manifest.json"]
    source += [] if kind == "mds" else ["--from", made.upstream]
    version = sync(*source).json["version"]
    touch_all(dest)
    again = sync(*source).json
    assert (again["version"], again["staged"], again["bytes_fetched"]) == (version, 0, 0)
    touch_all(dest)
    stagein("index", dest)
    stagein("check", dest)
