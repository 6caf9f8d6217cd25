"""Generate a small source, stage it through the Prefect flow, and show the result.

It all happens in a new temporary folder, which is left for you to look at.

examples:
  stagein demo
  stagein demo --no-prefect
"""

import argparse
import shlex
import shutil
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow.parquet as pq

from stagein.cli import check, sync
from stagein.cli.command import Outcome
from stagein.cli.demo_source import PART_BYTES, TARRED, write_data_set
from stagein.destination import readiness
from stagein.destination.durable import disk_errors
from stagein.flows.launch.settings import configured_server
from stagein.packing.packing import pack
from stagein.progress import current_progress
from stagein.reports.markup import text_table
from stagein.reports.model import Cell, Table, size
from stagein.staging.job import Job

FAILED = sync.FAILED
_SAMPLE_COLUMNS = ["index", "shard", "offset", "bytes", "tokens"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-prefect", action="store_true", help="the same steps, with no server")


def run(args: argparse.Namespace) -> Outcome:
    with disk_errors("Cannot write the demo's source"):
        folder = Path(tempfile.mkdtemp(prefix="stagein-demo-"))
        source, original = folder / "source", folder / "original"
        write_data_set(original)
        pack(str(original), str(source), current_progress(), part_bytes=PART_BYTES, tarred=TARRED)
        shutil.rmtree(original)
    job = Job(source, folder / "data")
    staged = sync.stage(job.source, str(job.destination.root), no_prefect=args.no_prefect)
    fields = staged.fields | {"source": str(source), "dest": str(job.destination.root)}
    if staged.error:
        return Outcome(staged.summary, fields, staged.error)
    checked = check.outcome_of(readiness.check(job.destination))
    was_embedded = bool(fields["flow_run_id"]) and not configured_server()
    story = _story(job, source, staged.summary, checked.summary, was_embedded)
    return Outcome("\n".join(story), fields, checked.error)


def _story(job: Job, source: Path, staged: str, checked: str, was_embedded: bool) -> Iterator[str]:
    table = job.destination.table
    origin, dest = shlex.quote(str(source)), shlex.quote(str(job.destination.root))
    yield "The source: a manifest, a file in parts, a tarball and some plain files."
    objects = sorted(file for file in source.rglob("*") if file.is_file())
    yield _table((), [[str(f.relative_to(source)), size(f.stat().st_size)] for f in objects])
    yield f"\n$ stagein sync {origin} {dest}\n{staged}"
    yield f"\n$ stagein check {dest}\n{checked}"
    yield "\nWhat is staged, from .stagein/catalog/files.pq:"
    files = sorted(pq.read_table(table("files")).to_pylist(), key=lambda f: f["path"])
    rows = [[f["path"], size(f["bytes"]), f["sha256"][:12], f["item"]] for f in files]
    yield _table(("path", "bytes", "sha256", "item"), rows)
    samples = pq.read_table(table("samples"), columns=_SAMPLE_COLUMNS)
    yield f"\nThe first of {len(samples):,} documents, from samples.pq:"
    yield _table(_SAMPLE_COLUMNS, [list(map(str, s.values())) for s in samples[:3].to_pylist()])
    yield "\nTo try next:"
    yield f"  rm {dest}/tokens/val.bin"
    yield f"  stagein check {dest}  # names the missing file"
    yield f"  stagein sync {origin} {dest}  # fetches that file alone"
    yield f"  stagein audit {dest} --report audit.html  # reads every byte again"
    if was_embedded:
        yield "  stagein ui  # shows these runs in the Prefect UI"
    yield f"  rm -r {shlex.quote(str(source.parent))}"


def _table(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    return textwrap.indent(text_table(Table(headings, rows)), "  ")
