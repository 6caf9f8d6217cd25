"""Is DEST ready? Exits 0 if it is, and 1 if not. No network, no hashing, no Prefect.

examples:
  stagein check /scratch/data/nemotron && python train.py
  stagein check /scratch/data/nemotron --wait 3600 --expect 3f9c2a7b1d04
"""

import argparse
import logging
import math
import time
from collections.abc import Iterator

from stagein.cli.command import Outcome, Session, seconds_argument
from stagein.destination.layout import Destination
from stagein.destination.readiness import Readiness, check
from stagein.errors import Cancelled, NotReady, bullets
from stagein.units import counted, format_size

FAILED: dict[str, object] = {"version": None, "problems": []}
_POLL_SECONDS = 0.5
_log = logging.getLogger(__name__)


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


def run(args: argparse.Namespace, session: Session) -> Outcome:
    destination = Destination.at(args.dest)
    for _ in tries(destination, args.wait, session):
        readiness = check(destination, args.only, args.expect)
        if not readiness.problems:
            break
    return outcome_of(destination, readiness)


def tries(destination: Destination, seconds: float, session: Session) -> Iterator[None]:
    """Yields at once, and then again and again until the time is up."""
    deadline = time.monotonic() + seconds
    yield
    if seconds:
        _log.info("Waiting for %s to be ready.", destination.root)
    while (left := deadline - time.monotonic()) > 0:
        if session.stop.wait(min(left, _POLL_SECONDS)):
            raise Cancelled("Stopped waiting.")
        yield


def outcome_of(destination: Destination, readiness: Readiness) -> Outcome:
    receipt = readiness.receipt
    fields = {
        "version": receipt and receipt.version,
        "problems": [problem._asdict() for problem in readiness.problems],
        "changed_mutable": [problem._asdict() for problem in readiness.changed_mutable],
    }
    if readiness.problems or receipt is None:
        listed = (why if path == "." else f"{path}: {why}" for path, why in readiness.problems)
        error = NotReady(
            f"{destination.root} is not ready. `stagein sync` stages it.{bullets(listed)}"
        )
        return Outcome("", fields, error)
    summary = (
        f"{destination.root} is ready: version {receipt.version}, "
        f"{counted(receipt.files, 'file')}, {format_size(receipt.size)}."
    )
    if readiness.changed_mutable:
        listed = (f"{path}: {why}" for path, why in readiness.changed_mutable)
        summary += f"\nMutable files that jobs have changed:{bullets(listed)}"
    return Outcome(summary, fields)
