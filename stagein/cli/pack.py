"""Write DIR to OUT as a source that `stagein sync` stages: its objects, then manifest.json.

An update writes only what OUT lacks, and replaces the old version in one step. A run that is
stopped resumes.

examples:
  stagein pack /data/nemotron s3://corpora/nemotron
  stagein pack /data/nemotron /mnt/shared/nemotron --tar hf_cache --part-bytes 20GiB
  stagein pack ~/.cache/huggingface s3://corpora/models --exclude xet --dry-run
"""

import argparse
from collections.abc import Iterator

from stagein import api
from stagein.cli.command import Outcome
from stagein.cli.options import add_options, given_options
from stagein.errors import bullets
from stagein.packing import PackResult
from stagein.packing.options import PACK_OPTIONS
from stagein.paths import printable
from stagein.units import counted, format_size

_KEYS = (
    "host",
    "created",
    "version",
    "objects",
    "bytes",
    "bytes_written",
    "deleted",
    "objects_removed",
    "bytes_removed",
    "exclude",
    "left_out",
    "warnings",
)
_DRY_RUN_KEYS = ("write", "delete", "remove")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="the folder that holds the data")
    add("out", metavar="OUT", help="a folder, s3:// or any writable fsspec URL")
    tar = parser.add_mutually_exclusive_group()
    add_options(tar, [PACK_OPTIONS["tarred"]])
    tar.add_argument(
        "--no-tar", dest="tarred", action="store_const", const=[], help="drop OUT's --tar"
    )
    add_options(parser, PACK_OPTIONS.values(), but="tarred")


def run(args: argparse.Namespace) -> Outcome:
    result = api.pack(args.folder, args.out, **given_options(args, PACK_OPTIONS))
    keys = {key: getattr(result, key) for key in _KEYS + _DRY_RUN_KEYS * args.dry_run}
    for key in keys.keys() & {"exclude", "left_out", "delete"}:
        keys[key] = list(map(printable, keys[key]))
    return Outcome("\n".join((_preview if args.dry_run else _summary)(result)), keys)


def _summary(result: PackResult) -> Iterator[str]:
    yield (
        f"{result.url} is ready: {_totals(result)}, of which this run wrote "
        f"{format_size(result.bytes_written)}. It deleted {_deleted(result)}."
    )
    if result.removed:
        yield f"It removed {_removed(result)}."
    yield from _remembered(result)
    yield f"Its version is {result.version} (host {result.host}, created {result.created})."
    if result.old_bytes:
        yield (
            f"{format_size(result.old_bytes)} of old objects stay for nodes that are still "
            "fetching them. A later pack removes them; see --keep-old."
        )


def _preview(result: PackResult) -> Iterator[str]:
    for path, size in result.written.sorted_items():
        yield f"write   {path} ({format_size(size)})"
    yield from (f"delete  {printable(path)}" for path in result.deletions.paths)
    for name, size in result.removed.sorted_items():
        yield f"remove  {name} (an old object, {format_size(size)})"
    yield (
        f"{result.url} would have {_totals(result)}, of which a pack would write "
        f"{format_size(result.bytes_written)}. It would delete {_deleted(result)}."
    )
    if result.removed:
        yield f"It would remove {_removed(result)}."
    yield from _remembered(result)
    if result.version:
        yield f"Its version would be {result.version}."
    yield "Nothing was changed."


def _remembered(result: PackResult) -> Iterator[str]:
    if result.exclude:
        flags = " ".join(f"--exclude {glob!r}" for glob in result.exclude)
        yield f"Left out, until a pack is given --no-exclude: {flags}."
    if result.included:
        paths = bullets(map(printable, result.included))
        yield f"Packed by --include, until a pack is given --no-include:{paths}"


def _removed(result: PackResult) -> str:
    return f"{counted(result.objects_removed, 'old object')}, {format_size(result.bytes_removed)}"


def _totals(result: PackResult) -> str:
    return f"{counted(result.objects, 'object')}, {format_size(result.bytes)}"


def _deleted(result: PackResult) -> str:
    files = counted(result.deleted, "file")
    return files if result.deletions.is_exact else f"{files}, and any that large tarballs have lost"
