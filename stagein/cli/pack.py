"""Write DIR to OUT as a source that `stagein sync` stages: its objects, then manifest.json.

The same data gives the same hashes. A run that is stopped resumes.

examples:
  stagein pack /data/nemotron s3://corpora/nemotron
  stagein pack /data/nemotron /mnt/shared/nemotron --tar hf_cache --part-bytes 20GiB
"""

import argparse

from stagein.cli.command import Outcome, size_argument
from stagein.pack import DEFAULT_PART_BYTES, pack
from stagein.progress import current_progress
from stagein.units import counted, format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the folder that holds the data")
    parser.add_argument("out", metavar="OUT", help="a folder, s3:// or any writable fsspec URL")
    parser.add_argument(
        "--part-bytes",
        metavar="N",
        type=size_argument,
        default=DEFAULT_PART_BYTES,
        help=f"split larger files and tarballs (default: {DEFAULT_PART_BYTES >> 30}GiB)",
    )
    parser.add_argument(
        "--tar",
        metavar="SUBFOLDER",
        action="append",
        default=[],
        help="pack this folder of DIR as one tarball, best for many small files; repeatable",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace objects in OUT that were not packed from this machine",
    )


def run(args: argparse.Namespace) -> Outcome:
    result = pack(
        args.folder,
        args.out,
        current_progress(),
        part_bytes=args.part_bytes,
        tarred=args.tar,
        overwrite=args.overwrite,
    )
    summary = (
        f"{result.url} is ready: {counted(result.objects, 'object')}, {format_size(result.size)}, "
        f"of which this run wrote {format_size(result.bytes_written)}.\n"
        f"Its version is host {result.host}, created {result.created}."
    )
    fields = {
        "host": result.host,
        "created": result.created,
        "objects": result.objects,
        "bytes": result.size,
        "bytes_written": result.bytes_written,
    }
    return Outcome(summary, fields)
