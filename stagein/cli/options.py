"""The options that `sync` and `plan` share."""

import argparse
from dataclasses import fields
from typing import Any

from stagein.cli.command import seconds_argument, size_argument
from stagein.model import VERIFY_CHOICES
from stagein.staging.job import SyncOptions

SOURCE_HELP = (
    "a manifest or a list, a folder that holds one, a staged folder, or any folder with "
    "--no-manifest: a path, s3://, https://, hf:// or fsspec URL"
)
_GLOBS = {
    "--extract": "unpack the archives that match, each in its own folder",
    "--only": "only the items that match",
    "--exclude": "leave out the items that match",
    "--first": "publish these items as soon as they have verified, before the rest",
    "--mutable": "files that jobs may change",
}
_FLAGS = {
    "--no-manifest": "stage all that lies under SOURCE, which is a folder or a prefix",
    "--require-hashes": "refuse files that no hash of the source proves",
    "--force": "stage again, cached or not",
    "--prune": "delete the files that a version drops, in place of setting them aside",
    "--overwrite": "move someone else's file that is in the way to .stagein/displaced/",
    "--replace": "let another data set or a part take the place of what is staged, and delete "
    "the old files first if both do not fit",
    "--keep-previous": "keep what an update replaces or prunes, for `stagein rollback`",
    "--allow-older": "accept an older `created` from the same `host`",
    "--allow-damage": "stage damaged shards, and pages or pointers in the data's place",
    "--keep-compressed": "keep MDS shards compressed, in place of raw",
    "--decompress": "decompress the MDS shards of a packed set, a folder or a list",
    "--drain": "with --wait: new jobs wait for the update, so that they cannot put it off",
    "--keep-mtimes": "give a tarball's members the archive's times, not the time of staging",
    "--requester-pays": "accept the charges of a requester-pays S3 bucket",
}


def add_sync_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--from",
        dest="mirrors",
        action="append",
        metavar="URL",
        help="where the data is, if not beside the manifest; repeat it for mirrors",
    )
    add("--node", metavar="NAME", help="this node (default: the host name)")
    for flag, purpose in _GLOBS.items():
        add(flag, action="append", metavar="GLOB", help=f"{purpose}; repeatable")
    add("--split", metavar="I/N", help="only the Ith of N shares of the shards, counted from 0")
    add("--expect", metavar="VERSION", help="refuse to publish any other version")
    add(
        "--verify",
        choices=VERIFY_CHOICES,
        help="pieces (default): by the source's piece digests if it has them, or else by every "
        "hash; parts: a join by its parts' hashes alone, on all cores; all: every hash and digest",
    )
    for flag, purpose in _FLAGS.items():
        add(flag, action="store_true", help=purpose)
    add("--wait", type=seconds_argument, metavar="S", help="wait this long for jobs that hold DEST")
    add("--min-free", type=size_argument, metavar="SIZE", help="disk to leave free, such as 50G")
    add("--limit-rate", type=size_argument, metavar="SIZE", help="bytes a second, such as 200M")
    add(
        "--stall-timeout",
        type=seconds_argument,
        metavar="S",
        help="drop a connection that makes no progress for this long (default: 30)",
    )
    add(
        "--retry-for",
        type=seconds_argument,
        metavar="S",
        help="wait this long for a source that has answered and then goes down (default: 15m)",
    )


def sync_options(args: argparse.Namespace) -> dict[str, Any]:
    return {field.name: getattr(args, field.name, None) for field in fields(SyncOptions)}
