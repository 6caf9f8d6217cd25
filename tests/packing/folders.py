import json
import os

from stagein.packing import pack
from stagein.progress import Progress
from stagein.staging.job import Job
from stagein.staging.sync import sync
from tests.support.trees import tree_of


def fill(root, files):
    """Bytes make a file, text a link, and None a folder."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir()
        elif isinstance(content, str):
            path.symlink_to(content)
        else:
            path.write_bytes(content)
    return root


def whole_tree(root):
    folders = {os.path.relpath(path, root) for path, _, _ in os.walk(root)}
    return tree_of(root), {name for name in folders if not name.startswith(".stagein")}


def manifest_of(out):
    return json.loads((out / "manifest.json").read_text())


def packed(data, out, progress=None, **options):
    """`stagein pack` in this process, which spares a test the command's start."""
    return pack(str(data), str(out), progress or Progress(), **options)


def synced(source, dest, **options):
    result = sync(Job.from_keywords(source, dest, **options))
    assert result.ok, result.error
    return result


class Meddler(Progress):
    """Acts once, when this many bytes have been uploaded."""

    def __init__(self, after, action):
        super().__init__()
        self.left, self.action, self.is_uploading = after, action, False

    def start(self, phase, total=None):
        self.is_uploading = phase == "pack"

    def advance(self, count, bar=None):
        if self.is_uploading:
            self.left -= count
            if self.left <= 0 < self.left + count:
                self.action()
