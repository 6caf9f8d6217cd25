"""Read every byte of DEST from the disk, and compare it with what was staged.

Exits 0 if all is intact, and 1 if not. Damage makes `check` fail until it is mended.
Only --repair uses the network, and it fetches only what is damaged.

examples:
  stagein audit /scratch/data/nemotron
  stagein audit /scratch/data/nemotron --sha256 --report audit.html
  stagein audit /scratch/data/nemotron --repair
"""

import argparse
from pathlib import Path

from stagein import api
from stagein.auditing import AuditResult, wording
from stagein.auditing.job import AUDIT_OPTIONS, REPAIR_OPTIONS
from stagein.auditing.report import report_fields
from stagein.cli.command import Outcome
from stagein.cli.options import add_options, given_options
from stagein.destination.readiness import leftovers_note, part_note
from stagein.errors import StageinError, bullets
from stagein.units import counted, format_duration, format_size

FAILED: dict[str, object] = {"version": None, "problems": [], "bytes_fetched": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dest", metavar="DEST", help="a staged folder")
    add_options(parser, AUDIT_OPTIONS.values(), but="source")
    add(
        "--report",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="write the report to FILE.html, .md or .json; repeatable",
    )
    add("--no-prefect", action="store_true", help="the same steps, with no server")
    for_repair = parser.add_argument_group("with --repair")
    add_options(for_repair, [AUDIT_OPTIONS["source"], *REPAIR_OPTIONS.values()])


def run(args: argparse.Namespace) -> Outcome:
    options = given_options(args, ["report", "no_prefect", *AUDIT_OPTIONS, *REPAIR_OPTIONS])
    try:
        result = api.audit(args.dest, **options)
    except StageinError as error:
        if not isinstance(error.result, AuditResult):
            raise
        return Outcome(summary(error.result), report_fields(error.result), error)
    return Outcome(summary(result, args.report), report_fields(result), result.error)


def summary(result: AuditResult, reports: list[Path] | None = None) -> str:
    read = f"{format_size(result.bytes_read)} in {format_duration(result.seconds)}"
    lines = [f"Read {read}, and compared it by {wording.METHODS[result.method]}."]
    if result.foreign:
        foreign = counted(len(result.foreign), "foreign file")
        lines.append(f"{foreign}, left alone:{bullets(result.foreign)}")
    if result.leftovers:
        lines.append(leftovers_note(result.leftovers))
    if result.receipt.warnings:
        lines.append(f"Warnings at staging:{bullets(result.receipt.warnings)}")
    if result.receipt.origin.part:
        lines.append(part_note(result.receipt.origin))
    for heading, findings in (
        ("Mutable files that jobs have changed", result.changed_mutable),
        (f"Repaired, fetching {format_size(result.bytes_fetched)}", result.repaired),
        ("Still damaged", result.problems if wording.has_stopped(result) else ()),
    ):
        if findings:
            lines.append(f"{heading}:{bullets(f'{f.path}: {f.problem}' for f in findings)}")
    if result.displaced:
        lines.append(f"Edits saved in .stagein/displaced/:{bullets(result.displaced)}")
    if result.unsaved:
        lines.append(wording.unsaved_note(result))
    lines += [f"Report: {file}" for file in reports or ()]
    if result.ok:
        files = counted(result.receipt.files, "file")
        lines.append(f"{result.dest} is intact: version {result.version}, {files}.")
    return "\n".join(lines)
