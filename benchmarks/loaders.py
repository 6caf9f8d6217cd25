"""The loaders' side of a race. It runs in their environment, and prints one JSON object.

    loaders.py count FOLDER
    loaders.py prepare REMOTE LOCAL

`start_up` is the time spent on imports, which is not held against them.
"""

import importlib.util
import json
import sys
import time
import types
from pathlib import Path


def count(folder: str) -> dict[str, float]:
    import webdataset

    start_up = time.perf_counter() - STARTED
    tars = sorted(map(str, Path(folder).glob("*.tar")))
    samples = sum(1 for _ in webdataset.WebDataset(tars, shardshuffle=False))
    return {"samples": samples, "start_up": start_up}


def prepare(remote: str, local: str) -> dict[str, float]:
    # Bare packages, because the real ones import torchvision and transformers.
    root = Path(importlib.util.find_spec("streaming").origin).parent
    for name, path in {"streaming": root, "streaming.base": root / "base"}.items():
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    from streaming.base.dataset import StreamingDataset

    start_up = time.perf_counter() - STARTED
    dataset = StreamingDataset(remote=remote, local=local, batch_size=1)
    for shard in range(dataset.num_shards):
        dataset.prepare_shard(shard)
    return {"samples": int(dataset.num_samples), "start_up": start_up}


if __name__ == "__main__":
    STARTED = time.perf_counter()
    print(json.dumps({"count": count, "prepare": prepare}[sys.argv[1]](*sys.argv[2:])))
