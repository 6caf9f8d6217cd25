"""Bring back the version that `sync --keep-previous` has kept. All or nothing, with no network.

`sync` then leaves DEST alone until the source has a newer version than the one that was left.

examples:
  stagein rollback /scratch/data/nemotron
  stagein rollback /scratch/data/nemotron --wait 2h --drain
"""

import argparse

from stagein import api
from stagein.cli.command import Outcome, seconds_argument
from stagein.destination.layout import Destination
from stagein.errors import SHOWN_IN_A_MESSAGE
from stagein.reports.markup import text_report
from stagein.reports.model import Report, listing

FAILED: dict[str, object] = {"version": None, "rolled_back_from": None, "displaced": []}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dest", metavar="DEST", help="a staged folder")
    add(
        "--wait",
        type=seconds_argument,
        default=0,
        metavar="S",
        help="wait this long for jobs that hold DEST",
    )
    add("--drain", action="store_true", help="with --wait: new jobs wait for the rollback")
    add(
        "--overwrite",
        action="store_true",
        help="move someone else's file that is in the way to .stagein/displaced/",
    )


def run(args: argparse.Namespace) -> Outcome:
    done = api.rollback(args.dest, wait=args.wait, drain=args.drain, overwrite=args.overwrite)
    left = done.rolled_back_from
    said = [
        f"{Destination.at(args.dest).root} is back at version {done.version}, from {left}.",
        f"A sync leaves it there until the source has a newer one, or is given --expect {left}.",
    ]
    moved = listing("Moved to .stagein/displaced/", done.displaced, SHOWN_IN_A_MESSAGE)
    return Outcome(text_report(Report("", paragraphs=said, tables=[moved])), done._asdict())
