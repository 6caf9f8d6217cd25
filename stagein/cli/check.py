"""Is DEST ready? Exits 0 if it is, and 1 if not. No network, no hashing, no Prefect.

examples:
  stagein check /scratch/data/nemotron && python train.py
  stagein check /scratch/data/nemotron --wait 3600 --expect 3f9c2a7b1d04
  stagein check /local/nemotron --split 2/8 --exact
"""

import argparse
import math
from typing import Any

from stagein import api
from stagein.cli.command import Outcome, seconds_argument
from stagein.destination.readiness import Readiness, leftovers_note, part_note
from stagein.errors import bullets
from stagein.units import counted, format_size

FAILED: dict[str, object] = {"version": None, "problems": []}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dest", metavar="DEST", help="a staged folder")
    parser.add_argument("--expect", metavar="VERSION", help="the version that it must hold")
    add_options(parser, wait=0)


def add_options(parser: argparse.ArgumentParser, wait: float) -> None:
    """Those that `hold` takes in the same way."""
    add = parser.add_argument
    add(
        "--wait",
        type=seconds_argument,
        default=wait,
        metavar="S",
        help=f"wait up to S seconds for it (default: {'no limit' if math.isinf(wait) else wait})",
    )
    given = "as it was given to sync"
    add("--only", action="append", default=[], metavar="GLOB", help=f"{given}, or to its --first")
    add("--exclude", action="append", default=[], metavar="GLOB", help=given)
    add("--split", metavar="I/N", help="the share that it must hold")
    add("--exact", action="store_true", help="fail on files that an earlier release left over")


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("wait", "only", "exclude", "split", "exact")}


def run(args: argparse.Namespace) -> Outcome:
    return outcome_of(api.check(args.dest, expect=args.expect, **options_of(args)))


def outcome_of(found: Readiness) -> Outcome:
    keys = ("version", "only", "exclude", "split", "path", "leftovers")
    fields = {key: getattr(found, key) for key in keys} | {
        "problems": [problem._asdict() for problem in found.problems],
        "changed_mutable": [problem._asdict() for problem in found.changed_mutable],
        "waiting": found.waiting and found.waiting._asdict(),
    }
    if not (found and (receipt := found.receipt)):
        return Outcome("", fields, found.error)
    holding = f"{counted(receipt.files, 'file')}, {format_size(receipt.size)}"
    lines = [f"{found.dest} is ready: version {receipt.version}, {holding}."]
    if found.part:
        lines.append(part_note(receipt.origin))
    if found.changed_mutable:
        listed = (f"{path}: {why}" for path, why in found.changed_mutable)
        lines.append(f"Mutable files that jobs have changed:{bullets(listed)}")
    if found.leftovers:
        lines.append(leftovers_note(found.leftovers))
    if found.waiting:
        lines.append(str(found.waiting))
    return Outcome("\n".join(lines), fields)
