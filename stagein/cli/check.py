"""Is DEST ready? Exits 0 if it is, and 1 if not. No network, no hashing, no Prefect.

examples:
  stagein check /scratch/data/nemotron && python train.py
  stagein check /scratch/data/nemotron --wait 3600 --expect 3f9c2a7b1d04
"""

import argparse
import math

from stagein import api
from stagein.cli.command import Outcome, seconds_argument
from stagein.destination.readiness import Readiness
from stagein.errors import bullets
from stagein.units import counted, format_size

FAILED: dict[str, object] = {"version": None, "problems": []}


def add_arguments(parser: argparse.ArgumentParser, wait: float = 0) -> None:
    parser.add_argument("dest", metavar="DEST", help="a staged folder")
    parser.add_argument(
        "--wait",
        type=seconds_argument,
        default=wait,
        metavar="S",
        help=f"wait up to S seconds for it (default: {'no limit' if math.isinf(wait) else wait})",
    )
    parser.add_argument("--expect", metavar="VERSION", help="the version that it must hold")
    parser.add_argument(
        "--only", action="append", default=[], metavar="GLOB", help="as it was given to sync"
    )


def run(args: argparse.Namespace) -> Outcome:
    return outcome_of(api.check(args.dest, wait=args.wait, expect=args.expect, only=args.only))


def outcome_of(found: Readiness) -> Outcome:
    fields = {
        "version": found.version,
        "problems": [problem._asdict() for problem in found.problems],
        "changed_mutable": [problem._asdict() for problem in found.changed_mutable],
    }
    if not (found and (receipt := found.receipt)):
        return Outcome("", fields, found.error)
    summary = (
        f"{found.dest} is ready: version {receipt.version}, "
        f"{counted(receipt.files, 'file')}, {format_size(receipt.size)}."
    )
    if found.changed_mutable:
        listed = (f"{path}: {why}" for path, why in found.changed_mutable)
        summary += f"\nMutable files that jobs have changed:{bullets(listed)}"
    return Outcome(summary, fields)
