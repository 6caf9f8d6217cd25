"""Checks the shards among the packed files, since a hash would vouch for their damage too."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import closing

from stagein.disk_dict import DiskDict
from stagein.errors import DataError, bullets
from stagein.hashing import sha256_of
from stagein.pack.contents import Contents
from stagein.pack.log import PackLog
from stagein.paths import printable
from stagein.progress import Progress
from stagein.runtime.processes import Processes
from stagein.shards.files import Shard, StagedFile, StagedFiles, could_hold_samples
from stagein.sources import source_errors
from stagein.spool import Spool
from stagein.units import counted

_log = logging.getLogger(__name__)


def check_shards(
    contents: Contents, log: PackLog, progress: Progress, allow_damage: bool
) -> list[str]:
    """Returns what is damaged, or without `allow_damage` raises. Sound ones are read only once."""
    stamps = DiskDict[tuple[int, int, int]]()

    def candidates() -> Iterator[StagedFile]:
        for node in contents.entries:
            if could_hold_samples(node.path) and (location := contents.root / node.path).is_file():
                status = os.stat(location)  # a loader follows links
                stamps[node.path] = status.st_ino, status.st_size, status.st_ctime_ns
                yield StagedFile(node.path, location, status.st_size, "", None, None)

    if not (files := StagedFiles(candidates())):
        return []
    from stagein.shards import mds_entries  # pyarrow is slow to import
    from stagein.shards.discovery import find_shards
    from stagein.shards.indexes import scan_found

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
        found = find_shards(files, every_tar=False)
        damage, sound = list(found.missing), set(log.notes.get("sound", "").split())
        sound &= set(map(key_of, found.shards))
        due = Spool(shard for shard in found.shards if key_of(shard) not in sound)
        progress.start("check shards", sum(shard.data.size for shard in due))
        sound.update(
            key_of(s) for s, _ in scan_found(due, files, processes, damage.append, prepare)
        )
    if due:
        log.note({"sound": " ".join(sound)})
    if damage and not allow_damage:
        raise DataError(
            f"Nothing was packed, because of {counted(len(damage), 'fault')} in the shards. To "
            f"pack them as they are, add --allow-damage:{bullets(damage)}"
        )
    for warning in damage + found.warnings:
        _log.warning("%s", warning)
    return damage + found.warnings
