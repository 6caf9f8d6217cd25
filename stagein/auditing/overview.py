"""What a destination holds, for a report: by evidence, by group, and what is not stagein's."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from operator import itemgetter
from typing import Any, TypeVar

from stagein.auditing.result import Finding, Group, Method, Proof
from stagein.destination.layout import Destination
from stagein.destination.records import Records
from stagein.model import STATE_FOLDER
from stagein.paths import printable
from stagein.runtime.cancellation import is_cancelled
from stagein.spool import Index, Keys, Spool
from stagein.tree import walk
from stagein.units import counted

T = TypeVar("T")
Sums = dict[T, list[int]]
MOST_GROUPS = 10_000  # a data set may have a folder for each of its samples
_TOP_LEVEL, _OTHERS = "(top level)", "(all others)"
_WITHOUT_HASH = {
    "count": "Size, structure and sample count only: the source gave no hash",
    "size": "Size only: the source gave no hash",
    "generated": "Built here from the verified data",
}
_IN_SEGMENTS = {  # by the end of `verified_by`
    "pieces": "Each piece matched the BLAKE3 digest in the source's piece list",
    "parts": "Each part matched the source's {}; the whole was not hashed",
}
_log = logging.getLogger(__name__)


def proofs_of(records: Records, method: Method) -> list[Proof]:
    sums: Sums[tuple[str, bool]] = _sums()
    for header in (record.header for record in records):
        evidence = header.verified_by, bool(header.archive_sha256)
        _add(sums[evidence], (1, header.files, header.size))
    proofs = [_proof(*evidence, figures, method) for evidence, figures in sums.items()]
    return sorted(proofs, key=lambda proof: -proof.size)


def _proof(basis: str, unpacked: bool, figures: Sequence[int], method: Method) -> Proof:
    items, files, size = figures
    basis, _, from_peer = basis.partition("@")
    basis, _, tag = basis.partition("+")
    what = "Indexes and catalogs" if basis == "generated" else "Files"
    at_staging = _WITHOUT_HASH.get(basis, f"Matched the source's {basis}")
    algorithm, _, segments = basis.rpartition("-")
    if in_segments := _IN_SEGMENTS.get(segments):
        at_staging = in_segments.format(algorithm)
    hashes = "sha256" if method == "sha256" else "piece hashes"
    now = f"Compared with the {hashes} taken at staging"
    if unpacked:
        what = f"Members of {counted(items, 'tarball')}"
        if in_segments:
            at_staging += ". The archive was then discarded"
        elif basis not in _WITHOUT_HASH:
            at_staging = f"Each archive matched the source's {basis}, and was then discarded"
        now = f"Each member compared with the {hashes} taken as it was unpacked"
    elif in_segments and method == "sha256":
        now = "sha256 of the whole computed, and compared with the source's"
    elif basis == method:
        now = "sha256 computed again, and compared with the one verified at staging"
    if tag:
        at_staging += f", and its {tag} stayed the same"
    if from_peer:
        at_staging = f"Matched a peer's records. There: {at_staging[0].lower()}{at_staging[1:]}"
    return Proof(what, files, size, basis if basis in _WITHOUT_HASH else "hash", at_staging, now)


def groups_of(
    destination: Destination, records: Records, problems: Sequence[Finding]
) -> list[Group]:
    """Sums up by group: a shard counts to its manifest's, and any other file to its folder."""
    shards = Index(Spool(_shards(destination, records, problems)), itemgetter(0))
    by_depth: dict[int, Sums[str]] = {1: _sums(), 2: _sums()}
    for entry in records.having("data").entries():
        if entry.kind != "folder":
            path = printable(entry.path)
            _, group, samples = shards.get(path) or (path, None, 0)
            folders = [group] if group else path.split("/", 2)[:-1]
            for depth, sums in by_depth.items():
                name = "/".join(folders[:depth]) or _TOP_LEVEL
                has_room = name in sums or len(sums) < MOST_GROUPS
                _add(sums[name if has_room else _OTHERS], (1, entry.size, samples))
    sums = by_depth[1 if len(by_depth[1]) > 1 else 2]  # one bar would say nothing
    groups = (Group(name, *figures) for name, figures in sums.items())
    return sorted(groups, key=lambda group: (-group.size, group.name))


def _sums() -> Sums[Any]:
    return defaultdict(lambda: [0, 0, 0])


def _add(total: list[int], more: Sequence[int]) -> None:
    for place, figure in enumerate(more):
        total[place] += figure


def _shards(
    destination: Destination, records: Records, problems: Sequence[Finding]
) -> Iterable[tuple[Any, ...]]:
    """Each shard's path, group and samples, unless their catalog is itself in doubt."""
    from stagein.parquet import read_rows  # pyarrow is slow to import

    path = str(destination.table("shards").relative_to(destination.root))
    if any(found.path == path for found in problems):
        return ()
    if not any(entry.path == path for entry in records.having("derived").entries()):
        return ()
    return read_rows(destination.root / path, ["path", "group", "samples"])


def foreign_files(published: Records) -> list[str]:
    """The files that stagein did not write."""
    own = Keys(entry.path for entry in _until_cancelled(published.entries()))
    found = walk(
        published.root, lambda folder: folder != STATE_FOLDER, guard=_warning_if_unlistable
    )
    files = (path for path, child in found if not child.is_dir(follow_symlinks=False))
    return sorted(p for p in _until_cancelled(files) if p != STATE_FOLDER and p not in own)


def _until_cancelled(values: Iterable[T]) -> Iterator[T]:
    return takewhile(lambda _: not is_cancelled(), values)


@contextmanager
def _warning_if_unlistable(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _log.warning("Cannot look for foreign files in %s: %s.", folder, error.strerror)
