"""The floor under a stage: the hashes that it must compute, over as many bytes from memory.

python benchmarks/hashing.py MANIFEST all|parts|pieces
"""

import hashlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from blake3 import blake3

BLOCK = bytes(range(256)) * (1 << 15)
Hash = tuple[int, object]  # bytes, and the hasher's class


def hashes(manifest: dict, verify: str) -> list[Hash]:
    """A join's first part is a prefix of the whole. A tarball's members are hashed too."""
    if "shards" in manifest:
        return [(shard["raw_data"]["bytes"], hashlib.sha256) for shard in manifest["shards"]]
    files, joins = manifest["files"], list(manifest["joins"].values())
    members = [
        (entry["bytes"], hashlib.sha256) for entry in files.values() if "extract_to" in entry
    ]
    if verify == "pieces":
        pieces = sum(entry["bytes"] for entry in files.values()) // len(BLOCK)
        return members + pieces * [(len(BLOCK), blake3)]
    joins = joins if verify == "all" else []
    firsts = {join["parts"][0] for join in joins}
    entries = joins + [entry for name, entry in files.items() if name not in firsts]
    return members + [(entry["bytes"], hashlib.sha256) for entry in entries]


def compute(one: Hash) -> None:
    size, digest = one[0], one[1]()
    for start in range(0, size, len(BLOCK)):
        digest.update(memoryview(BLOCK)[: size - start])


if __name__ == "__main__":
    due = hashes(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compute, sorted(due, key=lambda one: -one[0])))
