"""A small data set with the parts of a real one: a token stream, a tokenizer and an evaluation."""

import json
import random
from pathlib import Path

import numpy as np

TARRED = ("evals",)
PART_BYTES = 4_000_000
_VOCABULARY = 32_000
_DOCUMENTS = {"train": 5000, "val": 200}


def write_data_set(folder: Path) -> None:
    numbers, choices = np.random.default_rng(0), random.Random(0)
    for name in ("tokens", "tokenizer", *TARRED):
        (folder / name).mkdir(parents=True)
    for split, documents in _DOCUMENTS.items():
        lengths = numbers.integers(50, 2000, documents, dtype=np.int32)
        tokens = numbers.integers(0, _VOCABULARY, int(lengths.sum()), dtype=np.uint16)
        tokens.tofile(folder / f"tokens/{split}.bin")
        np.save(folder / f"tokens/{split}.doc_lengths.npy", lengths)
    (folder / "tokenizer/config.json").write_text(json.dumps({"vocab_size": _VOCABULARY}))
    for name, sign in (("add", 1), ("subtract", -1)):
        pairs = [(choices.randrange(100), choices.randrange(100)) for _ in range(100)]
        rows = (json.dumps({"a": a, "b": b, "answer": a + sign * b}) + "\n" for a, b in pairs)
        (folder / f"evals/{name}.jsonl").write_text("".join(rows))
