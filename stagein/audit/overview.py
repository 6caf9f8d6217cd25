"""What a destination holds, for a report: by evidence, by group, and what is not stagein's."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import takewhile
from pathlib import Path

from stagein.audit.result import Finding, Group, Method, Proof
from stagein.destination.layout import Destination
from stagein.destination.ownership import Ownership
from stagein.destination.records import Record, RecordHeader
from stagein.model import STATE_FOLDER
from stagein.paths import printable
from stagein.runtime.cancellation import is_cancelled
from stagein.tree import walk
from stagein.units import counted

_TOP_LEVEL = "(top level)"
_WITHOUT_HASH = {
    "count": "Size, structure and sample count only: the source gave no hash",
    "size": "Size only: the source gave no hash",
    "generated": "Built here from the verified data",
}
_log = logging.getLogger(__name__)


def proofs_of(records: Sequence[Record], method: Method) -> list[Proof]:
    alike: dict[tuple[str, bool], list[RecordHeader]] = defaultdict(list)
    for record in records:
        alike[record.header.verified_by, bool(record.header.archive_sha256)].append(record.header)
    proofs = [_proof(*evidence, headers, method) for evidence, headers in alike.items()]
    return sorted(proofs, key=lambda proof: -proof.size)


def _proof(basis: str, unpacked: bool, headers: list[RecordHeader], method: Method) -> Proof:
    basis, _, from_peer = basis.partition("@")
    basis, _, tag = basis.partition("+")
    what = "Indexes and catalogs" if basis == "generated" else "Files"
    at_staging = _WITHOUT_HASH.get(basis, f"Matched the source's {basis}")
    hashes = "sha256" if method == "sha256" else "piece hashes"
    now = f"Compared with the {hashes} taken at staging"
    if unpacked:
        what = f"Members of {counted(len(headers), 'tarball')}"
        if basis not in _WITHOUT_HASH:
            at_staging = f"Each archive matched the source's {basis}, and was then discarded"
        now = f"Each member compared with the {hashes} taken as it was unpacked"
    elif basis == method:
        now = "sha256 computed again, and compared with the one verified at staging"
    if tag:
        at_staging += f", and its {tag} stayed the same"
    if from_peer:
        at_staging = f"Matched a peer's records. There: {at_staging[0].lower()}{at_staging[1:]}"
    files, size = sum(header.files for header in headers), sum(header.size for header in headers)
    return Proof(what, files, size, basis if basis in _WITHOUT_HASH else "hash", at_staging, now)


def groups_of(
    destination: Destination, records: Sequence[Record], problems: Sequence[Finding]
) -> list[Group]:
    """Sums up by group: a shard counts to its manifest's, and any other file to its folder."""
    shards = _shards(destination, records, problems)
    sums: dict[tuple[str, ...], list[int]] = defaultdict(lambda: [0, 0, 0])
    for record in (record for record in records if record.header.role == "data"):
        for entry in record.entries():
            if entry.kind != "folder":
                path = printable(entry.path)
                group, samples = shards.get(path, (None, 0))
                folders = (group,) if group else tuple(path.split("/", 2)[:-1])
                _add(sums[folders], (1, entry.size, samples))
    depth = 1 if len({folders[:1] for folders in sums}) > 1 else 2  # one bar would say nothing
    merged: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
    for folders, figures in sums.items():
        _add(merged["/".join(folders[:depth]) or _TOP_LEVEL], figures)
    groups = (Group(name, *figures) for name, figures in merged.items())
    return sorted(groups, key=lambda group: (-group.size, group.name))


def _add(total: list[int], more: Sequence[int]) -> None:
    for place, figure in enumerate(more):
        total[place] += figure


def _shards(
    destination: Destination, records: Sequence[Record], problems: Sequence[Finding]
) -> dict[str, tuple[str | None, int]]:
    """Each shard's group and samples, unless their catalog is itself in doubt."""
    from stagein.parquet import read_rows  # pyarrow is slow to import

    path = f"{STATE_FOLDER}/catalog/shards.parquet"
    derived = (record for record in records if record.header.role == "derived")
    listed = any(entry.path == path for record in derived for entry in record.entries())
    if not listed or any(found.path == path for found in problems):
        return {}
    rows = read_rows(destination.root / path, ["path", "group", "samples"])
    return {shard: (group, samples) for shard, group, samples in rows}


def foreign_files(root: Path, published: Sequence[Record]) -> list[str]:
    """The files that stagein did not write."""
    found = walk(root, lambda folder: folder != STATE_FOLDER, guard=_warning_if_unlistable)
    with closing(Ownership(published)) as owners:
        return sorted(
            path
            for path, child in takewhile(lambda _: not is_cancelled(), found)
            if not (child.is_dir(follow_symlinks=False) or path == STATE_FOLDER or owners.of(path))
        )


@contextmanager
def _warning_if_unlistable(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _log.warning("Cannot look for foreign files in %s: %s.", folder, error.strerror)
