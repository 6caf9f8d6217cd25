"""The real loaders as judges. This file also runs as a script in their own environment.

`ask(("mds", folder), ("wids", index))` starts that script once and returns each job's answer.
"""

import contextlib
import hashlib
import importlib.util
import json
import struct
import subprocess
import sys
import tempfile
import types


def ask(*jobs):
    from tests.support.command import require_loaders

    result = subprocess.run(
        [require_loaders(), "-P", __file__],
        input=json.dumps(jobs, default=str),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def import_streaming(module):
    """`streaming/__init__.py` imports torchvision and transformers, so it is stepped over."""
    if "streaming" not in sys.modules:
        root = importlib.util.find_spec("streaming").submodule_search_locations[0]
        for name, folder in (("streaming", root), ("streaming.base", f"{root}/base")):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [folder]
    return importlib.import_module(f"streaming.base.{module}")


def _iterate(folder, **options):
    dataset = import_streaming("dataset").StreamingDataset(
        local=folder, shuffle=False, batch_size=1, **options
    )
    yield from dataset


def generated_mds(folder):
    """Each sample's id, and the sha256 of its decoded columns encoded as make_shards does."""
    listed = []
    for sample in _iterate(folder, validate_hash="sha256"):
        key, tokens = sample["id"].encode(), sample["input_ids"]
        array = struct.pack("<BH", 1 << 2 | 1, len(tokens)) + tokens.tobytes()
        content = struct.pack("<II", len(key), len(array)) + key + array
        listed.append([sample["id"], hashlib.sha256(content).hexdigest()])
    return listed


def mds_ids(folder):
    return [str(sample["id"]) for sample in _iterate(folder)]


def write_mds(folder, kind, count, options, first_id=0):
    """A set from the real writer. Sample N has the id `first_id` + N and, in MDS, N + 1 tokens."""
    import numpy as np

    formats = import_streaming("format")
    columns = {"id": "int", "text": "str"}
    if kind == "MDS":
        columns |= {"tokens": "ndarray", "pixels": "ndarray:uint8", "pair": "ndarray:int16:2"}
    writer = getattr(formats, f"{kind}Writer")
    with writer(out=folder, columns=columns, size_limit=4096, **options) as out:
        for number in range(count):
            sample = {
                "id": first_id + number,
                "text": f"café {number} " * 9,
                "tokens": np.arange(number + 1, dtype=np.uint16),
                "pixels": np.ones((2, 1 + number % 2 * 300), np.uint8),
                "pair": np.zeros(2, np.int16),
            }
            out.write({name: sample[name] for name in columns})


def write_tars(pattern, keys, per_shard):
    """Shards from the real writer. Returns what `webdataset` below should read from them."""
    from webdataset import ShardWriter

    with ShardWriter(pattern, maxcount=per_shard, verbose=0) as out:
        for key in keys:
            out.write({"__key__": key, "cls": len(key), "txt": key})
    return [[key, hashlib.sha256(f"{len(key)}{key}".encode()).hexdigest()] for key in keys]


def webdataset(shards):
    """Each sample's key, and the sha256 of its members' bytes."""
    from webdataset import WebDataset

    listed = []
    for sample in WebDataset(shards, shardshuffle=False):
        content = b"".join(value for name, value in sample.items() if not name.startswith("__"))
        listed.append([sample["__key__"], hashlib.sha256(content).hexdigest()])
    return listed


def webdataset_fields(shard):
    """Each sample's key and fields, or None if the library refuses the shard."""
    from webdataset import tarfile_to_samples

    try:
        samples = list(tarfile_to_samples()([{"url": shard}]))
    except ValueError:
        return None
    own = ("__key__", "__url__")
    return [[s["__key__"], [name for name in s if name not in own]] for s in samples]


def wids(index):
    from wids import ShardListDataset

    listed = []
    with tempfile.TemporaryDirectory() as cache:
        dataset = ShardListDataset(index, cache_dir=cache, transformations=[])
        for number in range(len(dataset)):
            sample = dataset[number]
            content = b"".join(value.read() for name, value in sample.items() if name[0] == ".")
            listed.append([sample["__key__"], hashlib.sha256(content).hexdigest()])
    return listed


def wids_fields(shard):
    """Like `webdataset_fields`."""
    from wids.wids import IndexedTarSamples

    try:
        samples = list(IndexedTarSamples(path=shard))
    except ValueError:
        return None
    return [[s["__key__"], [name[1:] for name in s if name[0] == "."]] for s in samples]


def run(code):
    """An example from the manual."""
    import_streaming("dataset")
    sys.modules["streaming"].StreamingDataset = import_streaming("dataset").StreamingDataset
    exec(code, {})


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        answers = [globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]
    json.dump(answers, sys.stdout)
