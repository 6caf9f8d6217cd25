import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stagein.packing import pack
from stagein.progress import Progress
from tests.packing.folders import fill, whole_tree
from tests.support.trees import tree_of

pytestmark = pytest.mark.slow

FEW_EXAMPLES = settings(
    max_examples=10,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
names = st.sampled_from(
    ["a", "a.part00", "a.tar", "manifest.json", "extras.tar", "é [*] ", "\udcff\n", "n" * 120]
)
leaves = st.one_of(
    st.binary(min_size=1, max_size=9).map(lambda seed: seed * 300),
    st.sampled_from([b"", bytes(1024), None]),
    names,
)
nested = st.recursive(leaves, lambda inner: st.dictionaries(names, inner, min_size=1), max_leaves=6)
trees = st.dictionaries(names, nested, min_size=3)


def flat(tree, prefix=""):
    for name, content in tree.items():
        if isinstance(content, dict):
            yield from flat(content, f"{prefix}{name}/")
        else:
            yield prefix + name, content


@contextmanager
def packed(tree, draw):
    folders = [name for name in ("a", "é [*] ") if isinstance(tree.get(name, b""), dict | None)]
    tarred = draw(st.sampled_from([folders, [], ["."]]))
    part_bytes = draw(st.sampled_from([1024, 700, 10**6]))
    with tempfile.TemporaryDirectory() as scratch:
        data, out, dest = (Path(scratch, name) for name in ("data", "out", "dest"))
        fill(data, dict(flat(tree)))
        options = {"part_bytes": part_bytes, "tarred": tarred, "allow_partial": True}
        pack(str(data), str(out), Progress(), **options)
        yield data, out, dest


@FEW_EXAMPLES
@given(trees, st.data())
def test_any_tree_comes_back_the_same(stagein, tree, choices):
    with packed(tree, choices.draw) as (data, out, dest):
        stagein("sync", out, dest, "--no-prefect")
        assert whole_tree(dest) == whole_tree(data)


@FEW_EXAMPLES
@given(trees, st.data(), st.booleans())
def test_any_cut_or_flipped_byte_is_caught(stagein, tree, choices, cut):
    with packed(tree | {"z": b"never empty"}, choices.draw) as (data, out, dest):
        files = json.loads((out / "manifest.json").read_text())["files"]
        name = choices.draw(st.sampled_from([name for name in files if files[name]["bytes"]]))
        content = bytearray((out / name).read_bytes())
        index = choices.draw(st.integers(0, len(content) - 1))
        content[index] ^= 1
        (out / name).write_bytes(content[:index] if cut else content)
        result = stagein("sync", out, dest, "--no-prefect", expect=None)
        has_twin = list(files.values()).count(files[name]) > 1
        if has_twin and not result.code:  # the same bytes are fetched once, under another name
            assert whole_tree(dest) == whole_tree(data)
            return
        assert result.code in ((3, 4) if cut else (4,))
        assert name in result.stderr
        assert not tree_of(dest)
