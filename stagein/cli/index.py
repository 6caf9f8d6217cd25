"""Check, index and catalog the shards that are already in DIR. No shard is changed.

It rebuilds a lost MDS index.json, merges nested ones, and writes the wids index and sizes.json for
a folder of tars. If any shard is damaged, it says which and writes nothing.

examples:
  stagein index /scratch/data/tokenized
  stagein index /scratch/data/tars --json
"""

import argparse
from dataclasses import asdict

from stagein import api
from stagein.cli.command import Outcome
from stagein.destination.layout import Destination
from stagein.errors import bullets
from stagein.units import counted

FAILED = dict.fromkeys(("shards", "samples"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the folder that holds the shards")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="move someone else's index that does not fit the shards to .stagein/displaced/",
    )
    parser.add_argument("--no-prefect", action="store_true", help="accepted, as for sync")


def run(args: argparse.Namespace) -> Outcome:
    indexed = api.index(args.folder, overwrite=args.overwrite)
    summary = (
        f"{counted(indexed.shards, 'shard')} with {counted(indexed.samples, 'sample')}, "
        f"catalogued in {Destination.at(args.folder).catalog}."
    )
    if indexed.written:
        summary += f"\nWrote:{bullets(indexed.written)}"
    return Outcome(summary, asdict(indexed))
