"""pyproject.toml names what the code imports, from the versions that `make lowest` passed on."""

import ast
import os
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.trees import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
REQUIRED = {
    canonicalize_name(requirement.name): requirement.specifier
    for requirement in map(
        Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dask"]
    )
}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_each_lower_bound_is_a_version_that_the_tests_passed_on():
    passed = dict(re.findall(r"(\S+)==(\S+)", (CHECKOUT / "tests/lowest-versions.txt").read_text()))
    bounds = {
        name: [Version(clause.version) for clause in specifier if clause.operator == ">="]
        for name, specifier in REQUIRED.items()
    }
    tested = {name: [Version(passed[name])] for name in REQUIRED if name in passed}
    assert bounds == tested, "run `make lowest`, and raise each bound to the version that it took"


def test_each_import_is_a_dependency():
    modules = {
        module.partition(".")[0]
        for folder, _, names in os.walk(CHECKOUT / "stagein", followlinks=True)
        for name in names
        if name.endswith(".py")
        for module in imported_by(Path(folder, name))
    }
    providers = packages_distributions()
    foreign = modules - sys.stdlib_module_names - {"stagein"}
    assert {canonicalize_name(providers.get(m, [m])[0]) for m in foreign} <= REQUIRED.keys()
