"""Stage a data set into DEST, or bring DEST up to date.

Nothing is published until every item has verified. A run that is stopped resumes.

examples:
  stagein sync --no-manifest s3://corpora/laion /scratch/data/laion
  stagein sync https://example.org/set/SHA256SUMS /scratch/data/set --extract '*.tar.gz'
  stagein sync s3://corpora/nemotron /scratch/data/nemotron
  stagein sync manifest.json /scratch/data/nemotron --from https://mirror.example/nemotron
  stagein sync hf://sentence-transformers/all-MiniLM-L6-v2 models/minilm --only '*.json'
"""

import argparse
from typing import Any

from stagein import api
from stagein.cli.command import Outcome
from stagein.cli.options import SOURCE_HELP, add_options, given_options
from stagein.destination.layout import Destination
from stagein.errors import result_or_raise
from stagein.reports.markup import text_report
from stagein.staging.job import SYNC_OPTIONS
from stagein.staging.summary import sync_report
from stagein.staging.sync import SyncResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("dest", metavar="DEST", help="the folder that will hold the data")
    add_options(parser, SYNC_OPTIONS.values(), but="dask")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--no-prefect", action="store_true", help="the same steps, with no server")
    add_options(how, [SYNC_OPTIONS["dask"]])


def run(args: argparse.Namespace) -> Outcome:
    return stage(args.source, args.dest, **given_options(args, ["no_prefect", *SYNC_OPTIONS]))


def stage(source: str, dest: str, **options: Any) -> Outcome:
    result = result_or_raise(api.sync, source, dest, **options)
    summary = text_report(sync_report(Destination.at(dest).root, result))
    return Outcome(summary, _fields(result), result.error)


def _fields(result: SyncResult) -> dict[str, Any]:
    keys: tuple[str, ...] = (
        "version",
        "staged",
        "cached",
        "failed",
        "bytes_fetched",
        "bytes_from_peers",
        "flow_run_id",
    )
    keys += ("pruned", "left_over", "unproven", "warnings", "displaced")
    changes = [change._asdict() for change in result.changes]
    return {key: getattr(result, key) for key in keys} | {"changes": changes}


FAILED = _fields(SyncResult())
