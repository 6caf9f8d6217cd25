"""Divides a data set into shares, by names and sizes alone, so that every node agrees."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import xxhash

from stagein.formats.names import name_of
from stagein.formats.registry import is_divided, is_index, stem_of

LARGE_BYTES = 64 << 20  # a file above this is divided, whatever its name
_PREFERRED_SHARES = 32
_DOCUMENT = re.compile(
    r"\..*|(README|LICEN[CS]E|NOTICE).*|\w*SUMS"
    r"|\D*\.(md|rst|txt|json|ya?ml|toml|cfg|py|sh|csv|tsv|html|pdf|model)|[^.\d]*"
)


def find_groups(sizes: Mapping[str, int], stated: Mapping[str, str]) -> dict[str, list[str]]:
    """The shards, each with its companions, by a name for the group. Other files are in none.

    `stated` gives the group of each file that is known to be part of a shard.
    """
    of_stated = {stem_of(path): group for path, group in stated.items()} | dict(stated)
    others = {path: stem_of(path) for path in sizes if path not in stated and not is_index(path)}
    groups: dict[str, list[str]] = {}
    for is_data in _rules(sizes):
        chosen = {p: stem for p, stem in others.items() if sizes[p] > LARGE_BYTES or is_data(p)}
        by_stem = {stem: stem for stem in chosen.values()}
        # A whole path is a stem too, for 7.tar.idx.
        by_stem |= {path: of_stated.get(stem, stem) for path, stem in chosen.items()} | of_stated
        groups = defaultdict(list)
        for path, group in stated.items():
            groups[group].append(path)
        for path, stem in others.items():
            if stem in by_stem:
                groups[by_stem[stem]].append(path)
        divided = sum(sizes[path] for paths in groups.values() for path in paths)
        if groups and 2 * divided >= sum(sizes[path] for path in (*stated, *others)):
            break
    return groups


def _rules(sizes: Mapping[str, int]) -> Iterator[Callable[[str], bool]]:
    """Ever wider rules for what is data. The first that takes in half of the bytes holds."""
    yield lambda path: is_divided(path, sizes)
    yield lambda path: not _DOCUMENT.fullmatch(name_of(path))
    yield lambda path: True


def deal(weights: Mapping[str, int], shares: int) -> dict[str, int]:
    """The share of each group. No two shares differ by more than the heaviest group.

    A group goes to the first share with room in an order that its name alone gives, or else to the
    lightest. So most groups stay where they are when others come, go or change their size.
    """
    loads, empty, dealt = [0] * shares, shares, dict[str, int]()
    room = sum(weight + 1 for weight in weights.values()) / shares
    for name in sorted(weights, key=lambda name: (-weights[name], name)):
        weight, key = weights[name] + 1, name.encode(errors="surrogateescape")
        tries = _PREFERRED_SHARES if len(weights) - len(dealt) > empty else 0
        preferred = (xxhash.xxh3_64_intdigest(key, seed) % shares for seed in range(tries))
        share = next((one for one in preferred if loads[one] + weight <= room), None)
        if share is None:
            share = loads.index(min(loads))
        empty -= not loads[share]
        loads[share] += weight
        dealt[name] = share
    return dealt
