"""Show what `sync` would do, and change nothing. Without DEST, only the manifest is read.

examples:
  stagein plan manifest.json
  stagein plan s3://corpora/nemotron /scratch/data/nemotron --json
"""

import argparse

from stagein.cli.command import Outcome
from stagein.cli.options import SOURCE_HELP, add_options, given_options
from stagein.reports.markup import text_report
from stagein.staging.job import SYNC_OPTIONS
from stagein.staging.preview import preview_of
from stagein.staging.summary import plan_report

FAILED = dict.fromkeys(("kind", "bytes_to_fetch", "peak_disk_bytes", "samples", "version"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument("dest", metavar="DEST", nargs="?", help="the folder to compare with")
    add_options(parser, SYNC_OPTIONS.values(), but="dask")
    parser.add_argument("--no-prefect", action="store_true", help="accepted, as for sync")


def run(args: argparse.Namespace) -> Outcome:
    seen = preview_of(args.source, args.dest, given_options(args, SYNC_OPTIONS))
    paths = ("add", "replace", "delete") if args.json else ()  # they may be millions
    keys = (*FAILED, "host", "created", *paths, "warnings", "notes")
    fields = {key: getattr(seen, key) for key in keys}
    fields["waiting"] = seen.waiting and seen.waiting._asdict()
    return Outcome(text_report(plan_report(seen)), fields)
