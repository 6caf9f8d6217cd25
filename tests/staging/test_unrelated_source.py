"""--prune with a source that has no path in common with the destination."""

import os
import pty

import pytest

from tests.support.trees import tree_of

WARNING = "no path in common"


@pytest.fixture(params=["files", "tarball"])
def before(request, source, sync):
    """What is staged, while the source now holds something else."""
    source.file("a", b"a").tar("data.tar", {"t/b": b"b"})
    sync()
    staged = source.expected
    source.drop("a").drop("data.tar").file("other", b"other")
    if request.param == "tarball":
        source.tar("data.tar", {"u/c": b"c"})
    return staged


def test_a_script_goes_on_with_a_warning_and_a_count(before, source, sync, dest):
    done = sync("--prune")
    assert WARNING in done["log"]
    assert done["pruned"] == len(before)
    assert tree_of(dest) == source.expected


@pytest.mark.parametrize(("answer", "code"), [(b"\n", 2), (b"y\n", 0)])
def test_a_person_is_asked(before, source, stagein, dest, answer, code):
    person, terminal = pty.openpty()
    flags = "--prune", "--no-prefect"
    run = stagein.start("sync", source.folder, dest, *flags, stdin=terminal, stderr=terminal)
    os.close(terminal)
    with open(person, "r+b", buffering=0) as screen:
        shown = b""
        while b"[y/N]" not in shown:
            shown += screen.read(4096)
        assert WARNING.encode() in shown
        assert tree_of(dest) == before
        screen.write(answer)
        result = stagein.finish(run, expect=code)
    assert tree_of(dest) == (before if code else source.expected)
    assert ("Pruned 2 files" in result.stdout) == (not code)


def test_a_renamed_tarball_is_related_by_its_members(source, sync):
    source.tar("v1.tar", {"t/a": b"a", "t/b": b"b"})
    sync()
    source.drop("v1.tar").tar("v2.tar", {"t/a": b"new"})
    assert WARNING not in sync("--prune")["log"]
