"""The command line's arguments for declared options (stagein/options.py)."""

import argparse
from collections.abc import Iterable
from typing import Any

from stagein.cli.command import seconds_argument, size_argument
from stagein.options import Kind, Option

SOURCE_HELP = (
    "a manifest or a list, a folder that holds one, a staged folder, or any folder with "
    "--no-manifest: a path, s3://, https://, hf:// or fsspec URL"
)
_ARGUMENTS: dict[Kind, dict[str, Any]] = {
    Kind.SWITCH: {"action": "store_true"},
    Kind.TEXT: {},
    Kind.TEXTS: {"action": "append", "metavar": "GLOB"},
    Kind.SIZE: {"type": size_argument, "metavar": "SIZE"},
    Kind.SECONDS: {"type": seconds_argument, "metavar": "S"},
}


def add_options(
    parser: argparse._ActionsContainer, options: Iterable[Option], but: str | None = None
) -> None:
    """Adds them to a parser or a group, `but` for one that the command adds elsewhere or lacks."""
    for option in options:
        if option.name == but:
            continue
        own: dict[str, Any] = {"metavar": option.metavar, "choices": option.choices}
        parser.add_argument(
            option.flag,
            dest=option.name,
            help=option.help + "; repeatable" * (option.kind is Kind.TEXTS),
            **_ARGUMENTS[option.kind] | {key: value for key, value in own.items() if value},
        )


def given_options(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
