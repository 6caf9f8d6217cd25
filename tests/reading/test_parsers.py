"""A quick, seeded taste of what `make fuzz` does at length."""

import random

import pytest

from stagein.errors import StageinError
from tests.reading.parsers import PARSERS


@pytest.mark.parametrize("name", PARSERS)
def test_a_mutated_input_gives_a_result_or_a_clear_error(name):
    parse, seeds = PARSERS[name]
    rng, refused = random.Random(0), 0
    for seed in seeds():
        parse(seed)
        for _ in range(400):
            at = rng.randrange(len(seed))
            noise = rng.choice([rng.randbytes(1), b"9", b"-", b"\xff" * 4, b""])
            try:
                parse(seed[:at] + noise + seed[at + rng.choice([len(noise), 7, 9999]) :])
            except StageinError:
                refused += 1
    assert refused
