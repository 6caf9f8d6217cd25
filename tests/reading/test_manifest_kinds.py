"""Code asks what a kind of manifest can do, so that a new kind needs only its declaration."""

import ast
from typing import get_args

import pytest

from stagein import manifest_kinds
from stagein.manifest_kinds import Traits, traits_of
from stagein.model import Kind
from tests.support.trees import CHECKOUT

KINDS = set(get_args(Kind))
# What the code calls a manifest or an origin. Entries and members have a `kind` too.
OWNERS = {"manifest", "origin", "whole", "given", "listed", "asked", "staged", "own", "old", "new"}
EXEMPT = {
    ("originals.py", "_staged_in_place"),  # imports format 1
    ("lists.py", "reader_for"),  # has just told the kind from a file's head
}


def name_of(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def is_of_a_manifest(node):
    return isinstance(node, ast.Attribute) and node.attr == "kind" and name_of(node.value) in OWNERS


def branches_on_a_kind(node):
    match node:
        case ast.Compare():
            asked, cases = [node.left, *node.comparators], [node]
        case ast.Match():
            asked, cases = [node.subject], [case.pattern for case in node.cases]
        case _:
            return False
    texts = {n.value for case in cases for n in ast.walk(case) if isinstance(n, ast.Constant)}
    kinds = [each for each in asked if name_of(each) == "kind"]
    if len(kinds) != 1:  # two kinds may be compared with each other
        return False
    return is_of_a_manifest(kinds[0]) or bool(texts & (KINDS - {"folder"}))


def test_no_code_tests_the_name_of_a_kind():
    found = [
        f"{file.relative_to(CHECKOUT)}:{node.lineno}"
        for file in sorted((CHECKOUT / "stagein").rglob("*.py"))
        for top in ast.parse(file.read_text()).body
        if (file.name, getattr(top, "name", None)) not in EXEMPT
        for node in ast.walk(top)
        if branches_on_a_kind(node)
    ]
    assert not found, "declare a trait in stagein/manifest_kinds.py, and ask for that"


@pytest.mark.parametrize(
    ("code", "is_found"),
    [
        ('plan.origin.kind != "folder"', True),
        ("manifest.kind in SOME_KINDS", True),
        ('kind in ("mds", "wids")', True),
        ('match other.kind:\n case "hub": pass', True),
        ('entry.kind == "folder"', False),
        ("old.kind == new.kind", False),
    ],
)
def test_the_search_finds_such_branches(code, is_found):
    assert any(map(branches_on_a_kind, ast.walk(ast.parse(code)))) == is_found


def test_every_kind_is_declared():
    assert set(manifest_kinds._TRAITS) == KINDS


def test_a_kind_from_a_later_release_has_the_defaults():
    assert traits_of("later") == Traits()
