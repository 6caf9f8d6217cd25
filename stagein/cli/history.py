"""List the versions that DEST has held, oldest first, with when each came and what changed.

examples:
  stagein history /scratch/data/nemotron
"""

import argparse

from stagein import api
from stagein.cli.command import Outcome
from stagein.destination.history import HistoryEntry
from stagein.destination.layout import Destination
from stagein.destination.previous import previous_receipt
from stagein.paths import shortened
from stagein.reports.markup import text_table
from stagein.reports.model import Cell, Table, number, size, utc

FAILED: dict[str, object] = {"versions": [], "previous_version": None}
_HEADINGS = ("When", "Version", "How", "Files", "Size", "Changes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dest", metavar="DEST", help="a staged folder")


def run(args: argparse.Namespace) -> Outcome:
    entries, kept = api.history(args.dest), previous_receipt(Destination.at(args.dest))
    lines = [text_table(Table(_HEADINGS, list(map(_row, entries))))]
    if kept:
        lines.append(f"Version {kept.version} is kept: `stagein rollback` brings it back.")
    if left := entries[-1].abandoned:
        lines.append(f"It stays until the source has a newer version than {left.version}.")
    versions = [entry.as_fields() for entry in entries]
    fields = {"versions": versions, "previous_version": kept and kept.version}
    return Outcome("\n".join(lines), fields)


def _row(entry: HistoryEntry) -> list[Cell]:
    facts = number(entry.files), size(entry.size)
    return [utc(entry.published_at), entry.version, entry.action, *facts, _changes(entry)]


def _changes(entry: HistoryEntry) -> str:
    if (change := entry.difference) is None:
        return "not recorded"
    if entry.action == "stage":
        return f"from {entry.source}"
    counts = {"added": change.added, "changed": change.changed, "removed": change.removed}
    said = ", ".join(f"{count:,} {verb}" for verb, count in counts.items() if count)
    one_of_each = {example[0]: shortened(example, 40) for example in reversed(change.examples)}
    named = " ".join(one_of_each[sign] for sign in "+~-" if sign in one_of_each)
    more = " …" * (sum(counts.values()) > len(one_of_each))
    return f"{said}: {named}{more}" if said else "only its indexes"
