"""The entries of an MDS index.json, and how they are made to fit the files on disk."""

import json
import posixpath
from collections.abc import Container, Iterable, Mapping
from typing import Any

from stagein.formats.interface import Comparison
from stagein.formats.mds.names import MDS_NAME
from stagein.formats.names import folder_of
from stagein.formats.shard import Scan, Scanned, Shard, StagedFile, damaged
from stagein.hashing import ALGORITHMS, Checksums
from stagein.model import ShardSpec
from stagein.paths import printable

Entry = dict[str, Any]
VERSION = 2
MAX_SHARD_BYTES = (1 << 32) - 1  # its offsets have 32 bits
# An entry's files. Those of the formats json, csv, tsv and xsv have their offsets in a .meta file.
ROLES = ("raw_data", "zip_data", "raw_meta", "zip_meta")


def spec_for(entry: Entry, role: str) -> ShardSpec:
    """The spec of the file that has this role in the entry."""
    group = folder_of(entry["raw_data"]["basename"]) or None
    return ShardSpec("mds", entry["samples"], group, json.dumps({"entry": entry, "role": role}))


def spec_without_entry(path: str) -> ShardSpec:
    role = "raw_data" if path.endswith(".mds") else "zip_data"
    return ShardSpec(
        "mds", None, folder_of(path) or None, json.dumps({"entry": None, "role": role})
    )


def unpack(spec: ShardSpec) -> tuple[Entry | None, str]:
    details = json.loads(spec.details)
    return details["entry"], details["role"]


def infos_of(entry: Entry) -> dict[str, dict[str, Any]]:
    """The `basename`, `bytes` and `hashes` of each of its files, by role."""
    return {role: entry[role] for role in ROLES if entry.get(role)}


def paths_of(entry: Entry) -> list[str]:
    return [info["basename"] for info in infos_of(entry).values()]


def whole_form(entry: Entry, files: Container[str]) -> tuple[str, str] | None:
    """The roles of its data and its offsets: raw if those are here, or else compressed."""
    infos = infos_of(entry)
    here = {role for role, info in infos.items() if info["basename"] in files}
    for form in ("raw", "zip"):
        data, table = f"{form}_data", f"{form}_meta" if "raw_meta" in infos else f"{form}_data"
        if data in here and table in here:
            return data, table
    return None


def shard_of(entry: Entry, files: Mapping[str, StagedFile]) -> Shard | None:
    """None if neither of its forms is whole."""
    if not (roles := whole_form(entry, files)):
        return None
    data, table = (files[entry[role]["basename"]] for role in roles)
    return Shard(data, table, spec_for(entry, roles[1]))


def entries_in(path: str, content: bytes) -> list[Entry]:
    """The entries of the index at `path`, with paths from the top. Another file has none."""
    return [renamed(entry, folder_of(path), "") for entry in parse_index(content) or ()]


def parse_index(content: bytes) -> list[Entry] | None:
    """The entries of an index.json, or None if it is no MDS index."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return None
    match document:
        case {"shards": [_, *_] as entries} if all(map(_is_entry, entries)):
            return list(entries)
    return None


def _is_entry(entry: Any) -> bool:
    match entry:
        case {"format": str(), "samples": int(), "raw_data": {"basename": _}}:
            return all(map(_is_info, infos_of(entry).values()))
    return False


def _is_info(info: Any) -> bool:
    match info:
        case {"basename": str(), "bytes": int(), "hashes": dict()}:
            return True
    return False


def renamed(entry: Entry, old_folder: str, new_folder: str) -> Entry:
    """The entry of an index in one folder, as an index in another must give it."""

    def name(info: dict[str, Any]) -> str:
        whole = posixpath.normpath(posixpath.join(old_folder, info["basename"]))
        return whole.removeprefix(f"{new_folder}/") if new_folder else whole

    return entry | {role: info | {"basename": name(info)} for role, info in infos_of(entry).items()}


def check_info(path: str, size: int, digests: Mapping[str, str], info: dict[str, Any]) -> None:
    if size != info["bytes"]:
        raise damaged(path, f"has {size:,} bytes, but its index says {info['bytes']:,}")
    for algorithm, found in digests.items():
        if (stated := str(info["hashes"].get(algorithm, found)).lower()) != found:
            raise damaged(path, f"has the {algorithm} {found}, but its index says {stated}")


def check_files(entry: Entry, files: Mapping[str, StagedFile]) -> None:
    """Checks the size and hashes of each of the entry's files that is here."""
    for info in infos_of(entry).values():
        if file := files.get(info["basename"]):
            check_info(file.path, file.size, _digests(file, info["hashes"]), info)


def known_hashes(names: Any) -> list[str]:
    listed = names if isinstance(names, list | dict) else ()
    return [name for name in listed if isinstance(name, str) and name in ALGORITHMS]


def _digests(file: StagedFile, algorithms: Any) -> dict[str, str]:
    wanted = known_hashes(algorithms)
    found = Checksums(set(wanted) - {"sha256"}).read(file.location).digests()
    return {name: found.get(name, file.sha256) for name in wanted}


def _rebuilt(shard: Shard, scan: Scan, files: Mapping[str, StagedFile]) -> Entry:
    """The entry that the shard's writer gave it."""
    config = scan.facts["config"]
    name = MDS_NAME.sub(r"\1", shard.data.path)
    ending = str(config.get("compression")).partition(":")[0]
    packed = files.get(f"{name}.{ending}")
    if shard.data.path not in (name, f"{name}.{ending}"):  # compressed after it was written
        packed = files[shard.data.path]
        config = config | {"compression": packed.path.rpartition(".")[2]}

    def info(file: StagedFile) -> dict[str, Any]:
        hashes = _digests(file, config.get("hashes"))
        return {"basename": file.path, "bytes": file.size, "hashes": hashes}

    if unpacked := scan.facts.get("unpacked"):
        hashes = {kind: unpacked[kind] for kind in known_hashes(config.get("hashes"))}
        raw = {"basename": name, "bytes": scan.facts["bytes"], "hashes": hashes}
    else:
        raw = info(files[name])
    added = {"samples": scan.samples, "raw_data": raw, "zip_data": info(packed) if packed else None}
    return {**config, **added}


def fitted(entry: Entry, files: Container[str]) -> Entry:
    """Drops a compressed form that is absent, or StreamingDataset would delete the raw shard."""
    packed = [role for role in ("zip_data", "zip_meta") if role in entry]
    if packed and all(entry[role] and entry[role]["basename"] in files for role in packed):
        return entry
    return entry | dict.fromkeys(["compression", *packed])


def _with_sha256(entry: Entry, scan: Scan, files: Mapping[str, StagedFile]) -> Entry:
    """Adds each file's sha256, and lists the hashes that a loader can then validate."""
    infos = {}
    for role, info in infos_of(entry).items():
        known = {}
        if file := files.get(info["basename"]):
            known["sha256"] = file.sha256
        elif role == "raw_data" and "raw_meta" not in entry:
            known["sha256"] = scan.facts["unpacked"]["sha256"]
        infos[role] = info | {"hashes": info["hashes"] | known}
    shared = set.intersection(*(set(info["hashes"]) for info in infos.values()))
    return entry | infos | {"hashes": sorted(shared)}


def entry_on_disk(shard: Shard, scan: Scan, files: Mapping[str, StagedFile]) -> Entry:
    return fitted(unpack(shard.spec)[0] or _rebuilt(shard, scan, files), files)


class ColumnComparison(Comparison):
    """Names the first shard with each set of columns that differs from the first of all."""

    def __init__(self) -> None:
        self._firsts: dict[str, str] = {}

    def add(self, shard: Shard, scan: Scan) -> None:
        config = unpack(shard.spec)[0] or scan.facts["config"]
        match config:
            case {"column_names": list(names), "column_encodings": list(encodings)}:
                columns = dict(sorted(zip(map(str, names), map(str, encodings), strict=False)))
            case _:
                columns = config.get("columns", {})
        self._firsts.setdefault(ascii(columns), printable(shard.data.path))

    def findings(self) -> list[str]:
        described = [f"{path} has {columns[:300]}" for columns, path in self._firsts.items()]
        return [
            f"MDS sets have different columns, so their samples will not batch together: "
            f"{other}, but {described[0]}"
            for other in described[1:]
        ]


def staged_index(scanned: Scanned, files: Mapping[str, StagedFile]) -> bytes:
    return index_bytes(
        _with_sha256(entry_on_disk(shard, scan, files), scan, files) for shard, scan in scanned
    )


def index_bytes(entries: Iterable[Entry]) -> bytes:
    """An index.json, as MDSWriter spells it."""
    return json.dumps({"shards": list(entries), "version": VERSION}, sort_keys=True).encode()
