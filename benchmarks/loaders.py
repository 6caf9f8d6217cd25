"""The loaders' side of a race. It runs in their environment, and prints one JSON object.

    python -m benchmarks.loaders count FOLDER
    python -m benchmarks.loaders prepare REMOTE LOCAL

`start_up` is the time spent on imports, which is not held against them.
"""

import json
import sys
import time
from pathlib import Path

from tests.support.loaders import import_streaming


def count(folder: str) -> dict[str, float]:
    import webdataset

    start_up = time.perf_counter() - STARTED
    tars = sorted(map(str, Path(folder).glob("*.tar")))
    samples = sum(1 for _ in webdataset.WebDataset(tars, shardshuffle=False))
    return {"samples": samples, "start_up": start_up}


def prepare(remote: str, local: str) -> dict[str, float]:
    streaming = import_streaming("dataset")
    start_up = time.perf_counter() - STARTED
    dataset = streaming.StreamingDataset(remote=remote, local=local, batch_size=1)
    for shard in range(dataset.num_shards):
        dataset.prepare_shard(shard)
    return {"samples": int(dataset.num_samples), "start_up": start_up}


if __name__ == "__main__":
    STARTED = time.perf_counter()
    print(json.dumps({"count": count, "prepare": prepare}[sys.argv[1]](*sys.argv[2:])))
