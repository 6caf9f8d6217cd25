"""Transfer sources with exactly the content that a test asks for."""

import hashlib
import io
import json
import random
import tarfile
from pathlib import Path

from stagein.hashing import PIECE_DIGESTS, Checksums
from stagein.manifests import piece_list, transfer
from stagein.manifests.context import ReadContext
from stagein.transfer.proof import is_listable

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def tarball(members):
    """Bytes are a file, text is a symlink to that target, and None is a folder."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            if content is None:
                info.type, info.mode = tarfile.DIRTYPE, 0o555
            elif isinstance(content, str):
                info.type, info.linkname = tarfile.SYMTYPE, content
            else:
                info.size = len(content)
            tar.addfile(info, io.BytesIO(content) if info.size else None)
    return buffer.getvalue()


def piece_list_keys(manifest, data, out):
    """Writes a piece list to the folder `out`, and returns what the manifest gains by it."""

    def digests(item):
        checksums = Checksums([PIECE_DIGESTS])
        for part in item.objects:
            checksums.read(data / part.name)
        return item, checksums.digest(PIECE_DIGESTS)

    items = transfer.read(manifest, ReadContext("", "", "")).items
    if not (content := piece_list.encode(map(digests, filter(is_listable, items)))):
        return {}
    entry = piece_list.manifest_entry("manifest.json", content)
    (out / entry["name"]).write_bytes(content)
    return {piece_list.KEY: entry}


class Handmade:
    """Each call writes its objects and the manifest. `expected` is in the form of `tree_of`."""

    def __init__(self, folder: Path, created="2026-01-01 00:00:00", host="packer"):
        self.folder = folder
        self.manifest = {"host": host, "created": created, "files": {}, "joins": {}}
        self._trees = {}

    @property
    def expected(self):
        return {path: value for tree in self._trees.values() for path, value in tree.items()}

    def file(self, name, content, parts=1):
        self._trees[name] = {name: sha256(content)}
        return self._item(name, content, parts, {})

    def tar(self, name, members, parts=1, compress=bytes, extract_to="."):
        prefix = "" if extract_to == "." else f"{extract_to}/"
        self._trees[name] = {
            prefix + path: f"-> {content}" if isinstance(content, str) else sha256(content)
            for path, content in members.items()
            if content is not None
        }
        return self._item(name, compress(tarball(members)), parts, {"extract_to": extract_to})

    def archive(self, name, content, parts=1):
        """An archive that the test has made. `expected` knows nothing of its members."""
        return self._item(name, content, parts, {"extract_to": "."})

    def drop(self, name):
        del self._trees[name]
        for path in self.manifest["joins"].pop(name, {"parts": [name]})["parts"]:
            del self.manifest["files"][path]
            (self.folder / path).unlink()
        return self.save()

    def list_pieces(self):
        """Writes the piece list of what is there now, as `pack` would."""
        return self.save(**piece_list_keys(self.manifest, self.folder, self.folder))

    def save(self, **changes):
        self.manifest |= changes
        (self.folder / "manifest.json").write_text(json.dumps(self.manifest))
        return self

    def _item(self, name, content, parts, extra):
        if parts == 1:
            self._object(name, content, extra)
        else:
            step = -(-len(content) // parts)
            names = [f"{name}.part{number:02d}" for number in range(parts)]
            for number, part in enumerate(names):
                self._object(part, content[number * step : (number + 1) * step], {})
            join = {"bytes": len(content), "sha256": sha256(content), "parts": names}
            self.manifest["joins"][name] = join | extra
        return self.save()

    def _object(self, name, content, extra):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content)
        self.manifest["files"][name] = {"bytes": len(content), "sha256": sha256(content)} | extra
