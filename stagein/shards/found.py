"""Checks, catalogs and indexes the shards among staged files that no manifest calls shards."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from itertools import chain
from pathlib import Path

from stagein.destination.hidden import location
from stagein.errors import DataError, bullets
from stagein.formats.registry import fit
from stagein.formats.shard import Misfit, Scan, Shard, StagedFile
from stagein.model import Manifest, Untar
from stagein.runtime.processes import Processes
from stagein.shards.catalog import write_catalog
from stagein.shards.discovery import find_shards, first_findings
from stagein.shards.files import NO_SHARD, UNCATALOGUED, Indexed, StagedFiles, gets_indexes
from stagein.shards.indexes import examine_found, found_indexes, write_files
from stagein.shards.misfits import Misfits
from stagein.shards.own_indexes import OwnIndex
from stagein.spool import Keys, Spool
from stagein.units import counted


def index_found(
    manifest: Manifest,
    files: StagedFiles,
    own_indexes: Mapping[str, StagedFile],
    out: Path,
    processes: Processes,
    allow_damage: bool,
) -> Indexed:
    """Writes the catalogs under `out`, and each index that is not among the source's own.

    Without `allow_damage` it raises for any fault. A right hash excuses none, since it fits a
    shard that was cut short before it was hashed just as well.
    """
    fitted = _fitted_indexes(manifest, files)
    write_files(out, fitted)
    for path, content in fitted.items():
        sha256 = hashlib.sha256(content).hexdigest()
        files[path] = StagedFile(path, Path(location(out, path)), len(content), sha256, None, None)
    found = find_shards(files, shards_only=False)
    warnings, faults, remarks = list[str](), Spool[str](), Spool[str]()
    damaged, misfits = Spool[StagedFile](), Misfits()

    def sound() -> Iterator[tuple[Shard, Scan]]:
        for shard, outcome in examine_found(found.shards, files, processes):
            if isinstance(outcome, Misfit):
                misfits.add(shard, outcome)
            elif isinstance(outcome, DataError):
                faults.append(f"{outcome} {UNCATALOGUED}" if allow_damage else str(outcome))
                damaged.extend((shard.data, shard.table))
            else:
                yield shard, outcome

    scanned = write_catalog(sound(), out, warnings)
    for finding, is_fault in misfits.judged(scanned):
        if is_fault:
            faults.append(finding)
        else:
            remarks.append(f"{finding} {NO_SHARD}")

    wanted = found_indexes(scanned, files, warnings) if gets_indexes(manifest) else {}
    absent = Spool(found.absent)
    for path in chain(own_indexes, (path for path in fitted if path not in own_indexes)):
        file = (own_indexes if path in own_indexes else files)[path].location
        index, content = OwnIndex(path, file, files), wanted.pop(path, b"")
        absent.extend(index.absent_shards())
        faults.extend(stale := list(index.faults(scanned)))
        remarks.extend(() if stale else index.remarks(content))
    is_left_out = _left_out_by_choice(manifest)
    for absence in chain(absent, found.gaps):
        (remarks if is_left_out(absence.paths) else faults).append(absence.finding)

    if faults and not allow_damage:
        for shard_file in damaged:
            if shard_file.notes:  # it lies in the work area, and its download may be at fault
                shard_file.location.unlink(missing_ok=True)
        raise DataError(
            f"The shards have {counted(len(faults), 'fault')}. Mend the source, or leave out a "
            "shard or a stale index with --exclude. To stage it all as it is, add "
            f"--allow-damage:{bullets(faults)}"
        )
    write_files(out, wanted)
    return Indexed.of(scanned, first_findings(chain(faults, remarks), "finding") + warnings)


def _left_out_by_choice(manifest: Manifest) -> Callable[[Iterable[str]], bool]:
    """Tells whether the source has one of some paths: outside the part, or as a mutable file."""
    paths = chain((s.name for s in manifest.listing), (item.path for item in manifest.items))
    names = cache(lambda: Keys(paths))
    folders = cache(lambda: tuple(s.name for s in manifest.listing if s.name.endswith("/")))
    return lambda some: any(p in names() or f"/{p}".startswith(folders()) for p in some)


def _fitted_indexes(manifest: Manifest, files: Mapping[str, StagedFile]) -> dict[str, bytes]:
    """Which shards a part has from tarballs shows only once they are unpacked."""
    if not (
        manifest.fitted_indexes and any(isinstance(item.sink, Untar) for item in manifest.items)
    ):
        return dict(manifest.fitted_indexes)
    pairs = ((p, fit(p, text, files, lambda paths: False)) for p, text in manifest.fitted_indexes)
    return {path: content for path, content in pairs if content}
