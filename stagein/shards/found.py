"""Checks, catalogs and indexes the shards among staged files that no manifest calls shards."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from stagein.errors import DataError, bullets
from stagein.model import Manifest, Untar
from stagein.runtime.processes import Processes
from stagein.shards.catalog import write_catalog
from stagein.shards.discovery import find_shards, first_findings
from stagein.shards.files import (
    MAX_INDEX_BYTES,
    MDS_INDEX,
    Indexed,
    Scan,
    Shard,
    StagedFile,
    StagedFiles,
    gets_indexes,
    is_vouched_for,
    name_of,
)
from stagein.shards.fitting import fit, listed_in, tars_in
from stagein.shards.indexes import examine_found, found_indexes, write_files
from stagein.spool import Spool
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

    Damage that a manifest's hash vouches for is what the publisher meant, and only a warning.
    """
    fitted = _fitted_indexes(manifest, files)
    write_files(out, fitted)
    for path, content in fitted.items():
        sha256 = hashlib.sha256(content).hexdigest()
        files[path] = StagedFile(path, out / path, len(content), sha256, None, None)
    found = find_shards(files, every_tar=False)
    warnings, faults, left_out = list[str](), Spool[str](), Spool[str]()
    if found.missing:
        is_meant = allow_damage or all(is_vouched_for(item, manifest) for item in manifest.items)
        (warnings if is_meant else faults).extend(found.missing)
    warnings += found.warnings
    damaged = Spool[StagedFile]()

    def sound() -> Iterator[tuple[Shard, Scan]]:
        for shard, outcome in examine_found(found.shards, files, processes):
            if not isinstance(outcome, str):
                yield shard, outcome
            elif allow_damage or (shard.data.is_vouched_for and shard.table.is_vouched_for):
                left_out.append(
                    f"{outcome} It is staged as it is, but left out of the catalog of samples."
                )
            else:
                faults.append(outcome)
                damaged.extend((shard.data, shard.table))

    scanned = write_catalog(sound(), out, warnings)
    warnings += first_findings(left_out, "finding")
    if faults:
        for file in damaged:
            if file.notes:  # it lies in the work area, and its download may be at fault
                file.location.unlink(missing_ok=True)
        raise DataError(
            f"The shards have {counted(len(faults), 'fault')}, and no manifest's hash shows that "
            "this is meant. Mend the source, or leave out a shard or a stale index with --exclude. "
            f"To stage it all as it is, write a manifest with `stagein manifest`:{bullets(faults)}"
        )
    if gets_indexes(manifest):
        for path, content in found_indexes(scanned, files, warnings).items():
            if path in own_indexes or path in fitted:
                own = own_indexes[path].location if path in own_indexes else out / path
                warnings += _differences(path, own, content)
            else:
                write_files(out, {path: content})
    return Indexed.of(scanned, warnings)


def _fitted_indexes(manifest: Manifest, files: Mapping[str, StagedFile]) -> dict[str, bytes]:
    """Which shards a part has from tarballs shows only once they are unpacked."""
    if not (
        manifest.fitted_indexes and any(isinstance(item.sink, Untar) for item in manifest.items)
    ):
        return dict(manifest.fitted_indexes)
    pairs = ((p, fit(p, text, files, lambda paths: False)) for p, text in manifest.fitted_indexes)
    return {path: content for path, content in pairs if content}


def _differences(path: str, file: Path, wanted: bytes) -> Iterator[str]:
    """Warns of a source's index that would lead a loader to other samples than are here."""
    is_readable = file.is_file() and file.stat().st_size <= MAX_INDEX_BYTES
    own = file.read_bytes() if is_readable else b""
    has, needs = ({paths[0] for paths in listed_in(path, content)} for content in (own, wanted))
    stays = f"{path} is the source's own, so it stays, but it"
    advice = f"With --exclude {path}, stagein writes one that fits."
    if unlisted := needs - has:
        yield f"{stays} lacks {counted(len(unlisted), 'shard')}, such as {min(unlisted)}. {advice}"
    elif (absent := has - needs) and name_of(path) != MDS_INDEX:  # those have been named
        yield f"{stays} lists {min(absent)}, which is no sound shard here. {advice}"
    elif name_of(path) != MDS_INDEX:
        stated = dict(tars_in(path, own))
        if stale := [(tar, count) for tar, count in tars_in(path, wanted) if stated[tar] != count]:
            tar, count = stale[0]
            yield f"{stays} gives {stated[tar]} samples for {tar}, which has {count}. {advice}"
