"""`pack` lists a bucket with the code that a source uses."""

import pytest

from stagein.packing.store import open_store

pytestmark = pytest.mark.server


def test_a_listing_of_many_pages_has_each_tag_as_pack_recorded_it(s3, monkeypatch):
    url, asked = s3.new_url(), []
    store = open_store(url)
    names = ["top", *(f"{folder}/{n}" for folder in ("a b+c", "é%41") for n in range(4))]
    written = {name: store.write(name, 1, iter([b"x"])) for name in names}
    s3.put(f"{url}2/beside", b"x")
    call = store._filesystem.call_s3

    def in_short_pages(method, **request):
        asked.append(request["Prefix"])
        return call(method, **request, MaxKeys=3)

    monkeypatch.setattr(store._filesystem, "call_s3", in_short_pages)
    assert dict(store.tags().items()) == written
    assert sum(prefix.endswith("/é%41/") for prefix in asked) == 2
