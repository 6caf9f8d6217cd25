"""What is written by hand for an option is held to its declaration (stagein/options.py)."""

import argparse
import inspect
import re
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import pytest

from stagein.auditing.job import AUDIT_OPTIONS, REPAIR_OPTIONS, AuditJob
from stagein.auditing.repair import _staging_job
from stagein.cli import audit, pack, plan, sync
from stagein.destination.receipt import Origin
from stagein.node.synced import fingerprint
from stagein.options import InRepair, Kind
from stagein.staging.idle import _digest_of
from stagein.staging.job import DEFAULT_MUTABLE, SYNC_OPTIONS, Job, SyncOptions

DOCS = Path(__file__).parent.parent / "docs"


def in_a_form(option, for_repair=False):
    """An option's help as a flow's docstring has it, where there are no flags and no metavars."""
    text = re.sub(r"--([\w-]+)", lambda flag: f"`{flag[1].replace('-', '_')}`", option.help)
    text = re.sub(r"\b(SOURCE|DEST)\b", lambda word: f"`{word[0].lower()}`", text)
    if option.kind is Kind.TEXTS and not option.metavar:
        text = f"globs: {text}"
    if option.metavar == "I/N":
        text = f"I/N: {text}"
    if option.choices:
        text = re.sub(rf"(^|; )({'|'.join(option.choices)})\b", r"\1`\2`", text)
    text = f"for a repair: {text}" if for_repair else text
    return f"{text[0].upper()}{text[1:]}."


def described(flow):
    return {
        name: " ".join(parameter["description"].split())
        for name, parameter in flow.parameters.properties.items()
    }


def flags_of(command):
    parser = argparse.ArgumentParser(add_help=False)
    command.add_arguments(parser)
    return set(parser._option_string_actions)


def test_every_field_of_the_sync_options_is_declared():
    assert list(SYNC_OPTIONS) == [field.name for field in fields(SyncOptions)]


def test_the_commands_take_the_declared_options():
    of_sync = {option.flag for option in SYNC_OPTIONS.values()} | {"--no-prefect"}
    of_audit = {option.flag for option in (AUDIT_OPTIONS | REPAIR_OPTIONS).values()}
    assert flags_of(sync) == of_sync
    assert flags_of(plan) == of_sync - {"--dask"}
    assert flags_of(audit) == of_audit | {"--report", "--no-prefect"}


@pytest.mark.slow
def test_the_flow_stage_describes_each_option_as_it_is_declared():
    from stagein.flows.stage import stage

    found = described(stage)
    del found["source"], found["dest"]
    assert found == {name: in_a_form(option) for name, option in SYNC_OPTIONS.items()}


@pytest.mark.slow
def test_the_flow_audit_takes_and_describes_each_option_as_it_is_declared():
    from stagein.flows.audit import audit

    found = described(audit)
    del found["dest"]
    assert found == {
        name: in_a_form(option, for_repair=name in ("source", *REPAIR_OPTIONS))
        for name, option in (AUDIT_OPTIONS | REPAIR_OPTIONS).items()
    }
    defaults = {name: inspect.signature(audit.fn).parameters[name].default for name in found}
    assert AuditJob.from_keywords("dest", **defaults) == AuditJob("dest")


@pytest.mark.parametrize(("page", "command"), [("reference.md", sync), ("pack.md", pack)])
def test_the_manual_lists_each_option(page, command):
    table = (DOCS / page).read_text().split("| Option | Meaning |")[1].split("\n\n")[0]
    first_cells = " ".join(re.findall(r"^\| (`--.*?) \| ", table, re.MULTILINE))
    assert sorted(re.findall(r"`(--[\w-]+)", first_cells)) == sorted(flags_of(command))


def test_the_receipt_has_each_option_that_a_repair_takes_from_it():
    staged = {name for name, one in SYNC_OPTIONS.items() if one.in_repair is InRepair.STAGED}
    assert staged <= {field.name for field in fields(Origin)}


def test_a_repair_stages_what_the_receipt_says_whatever_the_config_now_asks():
    staged = Origin(
        *("s3://b/k", ["s3://b/mirror"], "then", "transfer", "h", "c", "d", ["a*"]),
        mutable=[*DEFAULT_MUTABLE, "logs"],
        keep_compressed=True,
        split="0/2",
    )
    kept = {"limit_rate": 5, "overwrite": True, "wait": 9, "keep_mtimes": True}
    now = SyncOptions(only=("b*",), force=True, prune=True, verify="parts", dask="x", **kept)
    assert _staging_job(AuditJob("dest", options=now), staged).options == SyncOptions(
        mirrors=("s3://b/mirror",),
        node="then",
        only=("a*",),
        mutable=("logs",),
        keep_compressed=True,
        split="0/2",
        allow_damage=True,
        **kept,
    )


def test_the_stored_digests_of_the_options_stay_the_same():
    """A new option may change the idle note's, which costs each destination one plan. The node's
    must not change, or every node would sync when it is upgraded."""
    options = SyncOptions(node="n", only=("*.bin",), requester_pays=True, force=True, wait=5)
    job = Job("s3://b/k", "/data/a", options)
    origin = Origin("s3://b/k", [], "n", "transfer", "h", "c", "d", [], [], False)
    receipt = SimpleNamespace(origin=origin, version="v", published_at="t")
    assert _digest_of(job, receipt).startswith("dbf8ed786ea2e42b")
    assert fingerprint(SimpleNamespace(job=job)).startswith("75b727c5739a0e5d")
