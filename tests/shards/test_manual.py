"""The examples in docs/catalogs.md, run on staged data."""

import hashlib
import re
from collections import Counter

import pytest

from tests.support import loaders
from tests.support.trees import CHECKOUT

pytestmark = pytest.mark.slow

LOADING, *QUERIES = re.findall(
    r"```python\n(.*?)```", (CHECKOUT / "docs/catalogs.md").read_text(), re.DOTALL
)
NAMES = {"mds": "tokens", "webdataset": "pairs", "datacomp": "metadata"}


def test_the_examples_run_and_find_the_right_samples(
    generated, sync, stagein, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for kind, name in NAMES.items():
        sync(generated(kind).source, to=f"data/{name}")
    sync(generated("mds").source, to="data/same-names")
    found = {}
    exec("\n".join(QUERIES), found)

    contents = [found["sample"], b"".join(found["fields"].values()), found["caption"].encode()]
    assert [hashlib.sha256(content).hexdigest() for content in contents] == [
        generated(kind).samples[100][2] for kind in NAMES
    ]
    assert found["by_key"]["index"] == 7
    counted = Counter()
    for dataset, _, samples, _ in found["by_folder"]:
        counted[dataset] += samples
    sets = [*NAMES.items(), ("mds", "same-names")]
    assert counted == {name: len(generated(kind).samples) for kind, name in sets}

    loaders.ask(("run", LOADING))
    for name in NAMES.values():
        stagein("check", f"data/{name}")
