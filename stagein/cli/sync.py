"""Stage a manifest's data into DEST, or bring DEST up to date.

Nothing is published until every item has verified. A run that is stopped resumes.

examples:
  stagein sync s3://corpora/nemotron /scratch/data/nemotron
  stagein sync manifest.json /scratch/data/nemotron --from https://mirror.example/nemotron
  stagein sync hf://sentence-transformers/all-MiniLM-L6-v2 models/minilm --only '*.json'
"""

import argparse
from typing import Any

from stagein.cli.command import Outcome, Session
from stagein.cli.options import SOURCE_HELP, add_sync_options, sync_options
from stagein.errors import bullets
from stagein.flows.launch import sync_with_prefect
from stagein.staging.job import Job
from stagein.staging.run import SyncResult, sync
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


def run(args: argparse.Namespace, session: Session) -> Outcome:
    job = Job(args.source, args.dest, sync_options(args))
    return stage(job, session, with_prefect=not args.no_prefect, dask_address=args.dask)


def stage(
    job: Job, session: Session, *, with_prefect: bool, dask_address: str | None = None
) -> Outcome:
    progress, stop = session.progress, session.stop
    if with_prefect:
        result = sync_with_prefect(job, progress=progress, stop=stop, dask_address=dask_address)
    else:
        result = sync(job, progress, stop)
    return Outcome(summary(job, result), _fields(result), result.error)


def summary(job: Job, result: SyncResult) -> str:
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
        root = job.destination.root
        lines.append(f"{root} is ready: version {receipt.version}, {', '.join(holding)}.")
    return "\n".join(lines)


def _fields(result: SyncResult) -> dict[str, Any]:
    return {
        "version": result.receipt and result.receipt.version,
        "staged": result.staged,
        "cached": result.cached,
        "failed": result.failed,
        "bytes_fetched": result.bytes_fetched,
        "flow_run_id": result.flow_run_id,
    }


FAILED = _fields(SyncResult())
