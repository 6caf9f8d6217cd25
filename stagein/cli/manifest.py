"""Write a transfer manifest for the data under SOURCE. It is read once, and nothing is copied.

A run that is stopped resumes, and a later one reads only what has changed. If SOURCE changes
meanwhile, nothing is written.

examples:
  stagein manifest s3://corpora/tars -o s3://corpora/tars/manifest.json
  stagein manifest /mnt/shared/corpus -o corpus.json --exclude '*.tmp'
  stagein manifest 'https://host/train-{000..146}.tar' -o train.json
"""

import argparse
import shlex

from stagein import api
from stagein.cli.command import Outcome, size_argument
from stagein.units import counted, format_size

FAILED = dict.fromkeys(("host", "created", "files", "bytes", "bytes_read"))
_FLAGS = {
    "--force": "read every file, also those that an earlier run has read",
    "--overwrite": "replace a FILE that this command did not write",
    "--allow-damage": "describe what is there, even a page or a pointer in the data's place",
    "--requester-pays": "accept the charges of a requester-pays S3 bucket",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder or URL that can be listed, a list, or a pattern")
    add("-o", "--output", metavar="FILE", required=True, help="a path or URL, also inside SOURCE")
    add("--exclude", action="append", metavar="GLOB", help="leave out what matches; repeatable")
    add("--limit-rate", type=size_argument, metavar="SIZE", help="bytes a second, such as 200M")
    for flag, purpose in _FLAGS.items():
        add(flag, action="store_true", help=purpose)


def run(args: argparse.Namespace) -> Outcome:
    names = "exclude", "limit_rate", "force", "overwrite", "allow_damage", "requester_pays"
    result = api.manifest(args.source, args.output, **{name: getattr(args, name) for name in names})
    mirror = ["--from", result.data_url] if result.data_url else []
    summary = (
        f"{result.url} is ready: {counted(result.files, 'file')}, {format_size(result.bytes)}, "
        f"of which this run read {format_size(result.bytes_read)}.\n"
        f"Stage it with: {shlex.join(['stagein', 'sync', result.url, 'DEST', *mirror])}"
    )
    return Outcome(summary, {key: getattr(result, key) for key in FAILED})
