"""The floor under a stage: sha256 over as many bytes as its manifest asks for, from memory.

python benchmarks/hashing.py MANIFEST
"""

import hashlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK = bytes(8 << 20)


def lanes(manifest: dict) -> list[int]:
    """A join's first part is a prefix of the whole. A tarball's members are hashed too."""
    if "shards" in manifest:
        return [shard["raw_data"]["bytes"] for shard in manifest["shards"]]
    joins = manifest["joins"].values()
    firsts = {join["parts"][0] for join in joins}
    files = [entry for name, entry in manifest["files"].items() if name not in firsts]
    members = [entry for entry in files if "extract_to" in entry]
    return sorted((entry["bytes"] for entry in [*joins, *files, *members]), reverse=True)


def hash_lane(size: int) -> None:
    digest = hashlib.sha256()
    for start in range(0, size, len(BLOCK)):
        digest.update(memoryview(BLOCK)[: size - start])


if __name__ == "__main__":
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(hash_lane, lanes(json.loads(Path(sys.argv[1]).read_text()))))
