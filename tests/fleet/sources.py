"""Small sources whose versions a test makes one after another."""

import hashlib
import json
import time


def version_files(files):
    """What a source holds: `files`, then a manifest that is newer than any before it."""
    listed = {
        name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in files.items()
    }
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    manifest = {"host": "origin", "created": created, "files": listed, "joins": {}}
    return {**files, "manifest.json": json.dumps(manifest).encode()}


def write_version(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in version_files(files).items():
        (folder / "next").write_bytes(content)
        (folder / "next").replace(folder / name)


def upload_version(s3, url, files):
    for name, content in version_files(files).items():
        s3.put(f"{url}/{name}", content)
