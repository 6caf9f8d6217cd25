"""What a file's path says: its folder, its series and its place in an order."""

import re

_NUMBER = re.compile("[0-9]+")


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def natural_order(path: str) -> list[list[tuple[int, str]]]:
    """A sort key by which shard_2 comes before shard_10."""
    return [
        [(int(digits or -1), text) for digits, text in re.findall(r"([0-9]*)([^0-9]*)", part)]
        for part in path.split("/")
    ]


def series_of(path: str) -> str:
    """Equal for paths that differ only in their numbers."""
    return _NUMBER.sub("0", path)
