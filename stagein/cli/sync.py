"""Stage a manifest's data into DEST, or bring DEST up to date.

Nothing is published until every item has verified. A run that is stopped resumes.

examples:
  stagein sync s3://corpora/nemotron /scratch/data/nemotron
  stagein sync manifest.json /scratch/data/nemotron --from https://mirror.example/nemotron
  stagein sync hf://sentence-transformers/all-MiniLM-L6-v2 models/minilm --only '*.json'
"""

import argparse
from pathlib import Path
from typing import Any

from stagein import api
from stagein.cli.command import Outcome
from stagein.cli.options import SOURCE_HELP, add_sync_options, sync_options
from stagein.destination.layout import Destination
from stagein.errors import bullets, result_or_raise
from stagein.staging.sync import SyncResult
from stagein.units import counted, format_duration, format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("dest", metavar="DEST", help="the folder that will hold the data")
    add_sync_options(parser)
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--no-prefect", action="store_true", help="the same steps, with no server")
    how.add_argument(
        "--dask",
        metavar="ADDRESS",
        help="spread the items over this Dask cluster, whose workers all see DEST",
    )


def run(args: argparse.Namespace) -> Outcome:
    return stage(args.source, args.dest, no_prefect=args.no_prefect, **sync_options(args))


def stage(source: str, dest: str, **options: Any) -> Outcome:
    result = result_or_raise(api.sync, source, dest, **options)
    return Outcome(summary(Destination.at(dest).root, result), _fields(result), result.error)


def summary(root: Path, result: SyncResult) -> str:
    failed = f", {result.failed:,} failed" if result.failed else ""
    items = f"{counted(result.staged, 'item')} staged, {result.cached:,} cached{failed}"
    fetched = f"{format_size(result.bytes_fetched)} in {format_duration(result.seconds)}"
    lines = [f"{items}. Fetched {fetched}."]
    if result.displaced:
        lines.append(f"Moved to .stagein/displaced/:{bullets(result.displaced)}")
    if result.pruned:
        lines.append(f"Pruned {counted(result.pruned, 'file')}.")
    if result.left_over:
        left = counted(result.left_over, "file")
        lines.append(f"Kept {left} that the manifest no longer names; --prune removes those.")
    if result.error or not (receipt := result.receipt):
        lines.append("Nothing was published. Finished work is kept for the next run.")
    else:
        holding = [counted(receipt.files, "file"), format_size(receipt.size)]
        holding += [counted(receipt.samples, "sample")] if receipt.shards else []
        lines.append(f"{root} is ready: version {receipt.version}, {', '.join(holding)}.")
    return "\n".join(lines)


def _fields(result: SyncResult) -> dict[str, Any]:
    keys = ("version", "staged", "cached", "failed", "bytes_fetched", "flow_run_id")
    return {key: getattr(result, key) for key in keys}


FAILED = _fields(SyncResult())
