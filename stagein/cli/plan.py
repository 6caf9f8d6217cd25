"""Show what `sync` would do, and change nothing. Without DEST, only the manifest is read.

examples:
  stagein plan manifest.json
  stagein plan s3://corpora/nemotron /scratch/data/nemotron --json
"""

import argparse
from collections.abc import Sequence

from stagein import api
from stagein.cli.command import Outcome
from stagein.cli.options import SOURCE_HELP, add_sync_options, sync_options
from stagein.errors import SHOWN_IN_A_MESSAGE, bullets
from stagein.model import Item
from stagein.reports.markup import text_table
from stagein.reports.model import Table, size
from stagein.staging.preview import Preview
from stagein.units import counted, format_size

FAILED = dict.fromkeys(("kind", "bytes_to_fetch", "peak_disk_bytes", "samples"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("dest", metavar="DEST", nargs="?", help="the folder to compare with")
    add_sync_options(parser)
    parser.add_argument("--no-prefect", action="store_true", help="accepted, as for sync")


def run(args: argparse.Namespace) -> Outcome:
    seen = api.plan(args.source, args.dest, **sync_options(args))
    fields = {key: getattr(seen, key) for key in (*FAILED, "host", "created")}
    return Outcome(_summary(seen), fields | {"warnings": list(seen.warnings)})


def _summary(seen: Preview) -> str:
    free = "" if seen.free_bytes is None else f" ({format_size(seen.free_bytes)} free)"
    cached = f", {seen.cached:,} cached" if seen.cached else ""
    lines = [f"Manifest   {seen.kind}, from {seen.host}, created {seen.created}"]
    if seen.to_fetch or seen.cached:
        steps = bullets(_steps(seen.to_fetch).splitlines(), SHOWN_IN_A_MESSAGE + 1)
        lines.append(f"Steps      {counted(len(seen.to_fetch), 'item')} to stage{cached}{steps}")
    lines.append(f"To fetch   {_size(seen.bytes_to_fetch)}")
    lines.append(f"Peak disk  {_size(seen.peak_disk_bytes)}{free}")
    if seen.samples is not None:
        lines.append(f"Samples    {seen.samples:,}")
    if seen.warnings:
        lines.append(f"A sync would fail:{bullets(seen.warnings)}")
    return "\n".join(lines)


def _steps(items: Sequence[Item]) -> str:
    shown = items[:SHOWN_IN_A_MESSAGE]
    rows = [(item.verb, "" if item.size is None else size(item.size), item.path) for item in shown]
    return text_table(Table((), rows, left_out=len(items) - len(rows)))


def _size(count: int | None) -> str:
    unknown = "not in the manifest; give DEST to ask the source"
    return unknown if count is None else format_size(count)
