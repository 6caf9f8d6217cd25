"""How an option is declared: once, as a field of its command's dataclass.

    prune: bool = option(False, "delete the files that a version drops", in_repair=InRepair.OFF)

The command line's arguments, the keys of a node's config and the parsing of Python keywords are
made from the declarations. Tests hold the flows' parameters, the API's types and the manual to
them.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any

from stagein.errors import UsageError
from stagein.units import parse_duration, parse_size


class Kind(Enum):
    """What an option's value is, which follows from its field's type."""

    SWITCH = auto()
    TEXT = auto()
    TEXTS = auto()
    SIZE = auto()
    SECONDS = auto()


_KIND_OF_TYPE: dict[object, Kind] = {
    bool: Kind.SWITCH,
    **dict.fromkeys((str, str | None), Kind.TEXT),
    **dict.fromkeys((tuple[str, ...], Sequence[str], Sequence[str] | None), Kind.TEXTS),
    **dict.fromkeys((int, int | None), Kind.SIZE),
    **dict.fromkeys((float, float | None), Kind.SECONDS),
}


class Role(Enum):
    """What an option of `sync` bears on, and so what follows when its value changes.

              a sync with nothing to do plans anew    a node syncs when its config changes
    CONTENT   yes                                     yes
    GUARD     no                                      yes
    ACCESS    yes                                     no
    TUNING    no                                      no
    """

    CONTENT = auto()  # what is staged, or how it is proven
    GUARD = auto()  # whether a sync that has work may do it
    ACCESS = auto()  # how the source is asked
    TUNING = auto()  # how the work is done


class InRepair(Enum):
    """Where `audit --repair` gets an option of `sync` from, when it stages something again."""

    ASKED = auto()  # `audit` takes the option too
    STAGED = auto()  # from the receipt, whose `Origin` has a field of that name
    INHERITED = auto()  # from `AuditJob.options`, which on a node are the data set's
    OFF = auto()  # it is left at its default


@dataclass(frozen=True)
class Option:
    name: str
    kind: Kind
    help: str
    key: str  # its name on the command line and in a config
    metavar: str | None
    choices: Sequence[str] | None
    role: Role
    in_repair: InRepair

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")

    def parse(self, value: Any) -> Any:
        """From a value as people give it: `"50G"` for a size, one text or a list for several."""
        if self.kind is Kind.TEXTS:
            return tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
        if isinstance(value, str) and self.kind in (Kind.SIZE, Kind.SECONDS):
            return parse_size(value) if self.kind is Kind.SIZE else parse_duration(value)
        return value


def option(
    default: object | Callable[[], object],
    help: str,  # noqa: A002
    metavar: str | None = None,
    *,
    key: str | None = None,
    choices: Sequence[str] | None = None,
    role: Role = Role.CONTENT,
    in_repair: InRepair = InRepair.OFF,
    secret: bool = False,
) -> Any:
    """A dataclass field that is an option. A `secret` one is left out of `repr`."""
    facts = {"help": help, "metavar": metavar, "choices": choices}
    metadata = {"key": key, "facts": facts | {"role": role, "in_repair": in_repair}}
    if callable(default):
        return field(default_factory=default, repr=not secret, metadata=metadata)
    return field(default=default, repr=not secret, metadata=metadata)


def options_of(declaring: type) -> dict[str, Option]:
    """The options that a dataclass declares, by name and in its order."""
    return {
        each.name: Option(
            each.name,
            _KIND_OF_TYPE[each.type],
            key=each.metadata["key"] or each.name,
            **each.metadata["facts"],
        )
        for each in fields(declaring)
        if each.metadata
    }


def parse_keywords(known: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields' values for a caller's keywords. None leaves an option at its default."""
    if unknown := given.keys() - known.keys():
        raise UsageError(f"There is no option {min(unknown)}. Choose from {', '.join(known)}.")
    return {name: known[name].parse(value) for name, value in given.items() if value is not None}
