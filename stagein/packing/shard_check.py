"""Checks the shards among the packed files, since a hash would vouch for their damage too."""

import hashlib
import json
import logging
import os
from collections.abc import Container, Iterator
from contextlib import closing

from stagein.disk_dict import DiskDict
from stagein.errors import DataError, bullets
from stagein.formats.registry import could_hold_samples, is_index
from stagein.formats.shard import Misfit, Scan, Scanned, Shard, StagedFile
from stagein.hashing import sha256_of
from stagein.packing.contents import Contents
from stagein.packing.log import PackLog
from stagein.paths import printable
from stagein.progress import Progress
from stagein.runtime.processes import Processes
from stagein.shards.files import StagedFiles
from stagein.shards.misfits import Misfits
from stagein.sources import source_errors
from stagein.spool import Spool
from stagein.units import counted

_Stamp = tuple[int, int, int]
_log = logging.getLogger(__name__)


def check_shards(
    contents: Contents, log: PackLog, progress: Progress, allow_damage: bool
) -> list[str]:
    """Returns what is damaged, or without `allow_damage` raises. Sound ones are read only once."""
    stamps = DiskDict[_Stamp]()
    if not (files := StagedFiles(_candidates(contents, stamps))):
        return []
    from stagein.formats.mds import entries as mds_entries  # pyarrow is slow to import
    from stagein.shards.discovery import find_shards
    from stagein.shards.indexes import examine_found

    def described_files(shard: Shard) -> list[dict[str, object]]:
        entry = mds_entries.unpack(shard.spec)[0] if shard.format == "mds" else None
        return list(mds_entries.infos_of(entry or {}).values())

    def key_of(shard: Shard) -> str:
        named = (str(info["basename"]) for info in described_files(shard))
        facts = [stamps.get(path) for path in (shard.data.path, shard.table.path, *named)]
        return hashlib.sha256(ascii([shard.spec, facts]).encode()).hexdigest()[:16]

    def prepare(shard: Shard) -> None:
        for info in described_files(shard):
            if "sha256" in str(info["hashes"]) and (file := files.get(str(info["basename"]))):
                files[file.path] = file._replace(sha256=sha256_of(file.location))
        progress.advance(shard.data.size)

    with source_errors(printable(str(contents.root))), closing(Processes()) as processes:
        found = find_shards(files, shards_only=False)
        # Of each sound shard, its count and whether it is a plain tar, which indexes go by.
        sound: dict[str, tuple[int, bool]] = json.loads(log.notes.get("shards", "{}"))
        sound = {key: sound[key] for key in map(key_of, found.shards) if key in sound}
        due = Spool(shard for shard in found.shards if key_of(shard) not in sound)
        progress.start("check shards", sum(shard.data.size for shard in due))
        damage, misfits = found.missing + found.warnings, Misfits()
        for shard, outcome in examine_found(due, files, processes, prepare):
            if isinstance(outcome, Misfit):
                misfits.add(shard, outcome)
            elif isinstance(outcome, DataError):
                damage.append(str(outcome))
            else:
                sound[key_of(shard)] = outcome.samples, bool(outcome.facts.get("plain"))
        known = ((shard, sound.get(key_of(shard))) for shard in found.shards)
        scanned = [(shard, Scan(one[0], {"plain": one[1]})) for shard, one in known if one]
        damage += (finding for finding, is_fault in misfits.judged(scanned) if is_fault)
        damage += _index_faults(contents, files, scanned)
    if due:
        log.note({"shards": json.dumps(sound)})
    if damage and not allow_damage:
        raise DataError(
            f"Nothing was packed, because of {counted(len(damage), 'fault')} in the shards. To "
            f"pack them as they are, add --allow-damage:{bullets(damage)}"
        )
    for warning in damage:
        _log.warning("%s", warning)
    return damage


def _candidates(contents: Contents, stamps: DiskDict[_Stamp]) -> Iterator[StagedFile]:
    """The files that may be shards. Adds their stamps."""
    for node in contents.entries:
        if could_hold_samples(node.path) and (location := contents.root / node.path).is_file():
            status = os.stat(location)  # a loader follows links
            stamps[node.path] = status.st_ino, status.st_size, status.st_ctime_ns
            yield StagedFile(node.path, location, status.st_size, "", None, None)


def _index_faults(contents: Contents, files: Container[str], scanned: Scanned) -> Iterator[str]:
    """Where the folder's own indexes would lead a loader astray."""
    from stagein.shards.own_indexes import OwnIndex

    for node in contents.entries:
        if is_index(node.path):
            index = OwnIndex(node.path, contents.root / node.path, files)
            yield from (absence.finding for absence in index.absent_shards())
            yield from index.faults(scanned)
