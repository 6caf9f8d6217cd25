"""Delete what stagein wrote in DEST, and nothing else. Exits 1 if a job holds it.

Files that others have added or changed stay, and are listed. If it is stopped, run it again.

examples:
  stagein remove /scratch/data/nemotron --dry-run
  stagein remove /scratch/data/nemotron
"""

import argparse

from stagein import api
from stagein.cli.command import Outcome
from stagein.destination.activity import why_not_staged
from stagein.destination.layout import Destination
from stagein.destination.removal import Removal
from stagein.errors import SHOWN_IN_A_MESSAGE, Held
from stagein.reports.markup import text_report
from stagein.reports.model import Report, Table, code
from stagein.units import counted, format_size

FAILED: dict[str, object] = {"files": 0, "bytes_freed": 0, "left": []}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dest", metavar="DEST", help="a staged folder")
    add("--dry-run", action="store_true", help="show what would go and stay, and change nothing")
    add("--previous", action="store_true", help="delete only the version that --keep-previous kept")


def run(args: argparse.Namespace) -> Outcome:
    error = None
    try:
        removal = api.remove(args.dest, dry_run=args.dry_run, previous=args.previous)
    except Held as held:
        if held.result is None:
            raise
        removal, error = held.result, held
    fields = {
        "path": str(removal.path),
        "dry_run": args.dry_run,
        "files": removal.files,
        "bytes_freed": removal.bytes_freed,
        "left": [{"path": path, "reason": why} for path, why in removal.left.items()],
    }
    return Outcome(_summary(removal, args.dry_run, args.previous), fields, error)


def _summary(removal: Removal, dry_run: bool, previous: bool) -> str:
    if not removal.was_staged:
        why = "it keeps no version" if previous else why_not_staged(Destination(removal.path))
        return f"Nothing to remove from {removal.path}: {why}."
    what = "the kept version" if previous else counted(removal.files, "file")
    said = f"{'Would remove' if dry_run else 'Removed'} {what} from {removal.path}, "
    said += f"{'freeing' if dry_run else 'which freed'} {format_size(removal.bytes_freed)}."
    shown = list(removal.left.items())[:SHOWN_IN_A_MESSAGE]
    left = Table(
        ("Name", "Why"),
        [[code(path), why] for path, why in shown],
        "Would leave" if dry_run else "Left",
        left_out=len(removal.left) - len(shown),
    )
    return text_report(Report("", paragraphs=[said], tables=[left]))
