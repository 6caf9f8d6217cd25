"""The indexes of WebDataset shards: those that a source has, and those that stagein writes."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Callable, Container
from contextlib import suppress
from itertools import compress
from typing import Any

from stagein.formats.interface import Index
from stagein.formats.names import folder_of, name_of
from stagein.formats.shard import Scan, Scanned, Shard

TAR_ENDINGS = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
WIDS_INDEX = "shardindex.json"
SIZES = "sizes.json"  # open_clip's


class TarIndex(Index):
    """A wids index or a sizes.json."""

    def __init__(self, path: str, content: bytes) -> None:
        self._path, self._content = path, content
        tars = _tars_in(path, content)
        self.shards, self.counts = [[tar] for tar, _ in tars], dict(tars)
        self.expected = [  # not those that it names by a URL or from the root
            tar
            for tar in self.counts
            if tar.endswith(TAR_ENDINGS) and ":/" not in tar and not tar.startswith(("/", "../"))
        ]

    def can_list(self, shard: Shard, scan: Scan) -> bool:
        if shard.format != "webdataset":
            return False
        if name_of(self._path) == SIZES:
            return folder_of(shard.data.path) == folder_of(self._path)
        return bool(scan.facts["plain"])

    def fit(self, files: Container[str], is_due: Callable[[list[str]], bool]) -> bytes | None:
        stays = [paths[0] in files or is_due(paths) for paths in self.shards]
        if not any(stays):
            return None
        document = json.loads(self._content)
        if name_of(self._path) == SIZES:
            document = dict(compress(document.items(), stays))
        else:
            document["shardlist"] = list(compress(document["shardlist"], stays))
        return f"{json.dumps(document, indent=1)}\n".encode()


def _tars_in(path: str, content: bytes) -> list[tuple[str, object]]:
    """The path of each tar in a wids index or a sizes.json, with its stated count of samples."""
    document: Any = None
    with suppress(ValueError, RecursionError):
        document = json.loads(content)
    tars: list[tuple[Any, object]] = []
    match document:
        case {"shardlist": list(shards)} if name_of(path) == WIDS_INDEX:
            entries = (shard if isinstance(shard, dict) else {} for shard in shards)
            tars = [(entry.get("url"), entry.get("nsamples")) for entry in entries]
        case dict() if name_of(path) == SIZES:
            tars = [(isinstance(count, int) and name, count) for name, count in document.items()]
    if not all(isinstance(name, str) for name, _ in tars):
        return []
    folder = folder_of(path)
    return [(posixpath.normpath(posixpath.join(folder, name)), count) for name, count in tars]


def index_files(scanned: Scanned, warnings: list[str]) -> dict[str, bytes]:
    """The wids index, and the sizes.json that open_clip looks for beside each shard."""
    documents: dict[str, dict[str, Any]] = defaultdict(dict)
    listed = []
    for shard, scan in scanned:
        folder, slash, name = shard.data.path.rpartition("/")
        documents[folder + slash + SIZES][name] = scan.samples
        if scan.facts["plain"]:
            listed.append(
                {"url": shard.data.path, "nsamples": scan.samples, "filesize": shard.data.size}
            )
        else:
            warnings.append(
                f"{shard.data.path} is compressed, so it has no offsets and is not in {WIDS_INDEX}"
            )
    if listed:
        kind = {"__kind__": "wids-shard-index-v1", "wids_version": 1}
        documents[WIDS_INDEX] = kind | {"shardlist": listed}
    return {path: f"{json.dumps(value, indent=1)}\n".encode() for path, value in documents.items()}
