"""A node's config: the only place that says what the node may read and write."""

import difflib
import itertools
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC
from pathlib import Path
from typing import Any

import pydantic
from pydantic import AliasChoices, AliasGenerator, Field, StrictBool

from stagein.errors import UsageError, bullets
from stagein.fleet import config_values as values
from stagein.fleet.schedule import Schedule
from stagein.options import Kind
from stagein.staging.job import SYNC_OPTIONS, Job, SyncOptions


@dataclass(frozen=True)
class Dataset:
    name: str
    job: Job
    schedule: Schedule | None = None
    no_prefect: bool = False
    on_demand: bool = False
    audit_schedule: Schedule | None = None
    audit_rate: int | None = None
    audit_while_held: bool = False


@dataclass(frozen=True)
class Share:
    """How a node serves its peers."""

    listen: str  # HOST:PORT
    url: str | None = None
    rate: int | None = None
    certificate: str | None = None
    key: str | None = None


@dataclass(frozen=True)
class Config:
    node: str
    datasets: Mapping[str, Dataset]  # in the file's order
    export: str | None = field(default=None, repr=False)
    share: Share | None = None
    metrics: str | None = None  # HOST:PORT


_SPELLINGS = AliasGenerator(validation_alias=lambda key: AliasChoices(key, key.replace("_", "-")))


class _Keys(pydantic.BaseModel, extra="forbid", alias_generator=_SPELLINGS):
    """The keys that both tables take, apart from the options of `sync`."""

    no_prefect: StrictBool = False
    on_demand: StrictBool = False
    cron: values.Cron | None = None
    audit_cron: values.Cron | None = None
    audit_rate: values.Rate | None = None
    audit_while_held: StrictBool = False
    timezone: values.Zone | None = None
    jitter: values.Seconds | None = None

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _locate_errors(cls, value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except UsageError as error:
            raise ValueError(error) from None


# Each option of `sync` is a key, read as its name or else its kind says.
_BY_NAME = {"node": values.Name, "limit_rate": values.Rate, "stall_timeout": values.Timeout}
_BY_KIND: dict[Kind, object] = {
    Kind.SWITCH: StrictBool,
    Kind.TEXT: values.Text,
    Kind.TEXTS: values.Texts,
    Kind.SIZE: values.Size,
    Kind.SECONDS: values.Seconds,
}
_OPTIONS: dict[str, Any] = {
    name: (_BY_NAME.get(name) or _BY_KIND[option.kind], None)
    for name, option in SYNC_OPTIONS.items()
    if name != "mirrors"  # only a data set has it, as `from`
}
_SharedKeys: Any = pydantic.create_model("_SharedKeys", __base__=_Keys, **_OPTIONS)


class _DatasetTable(_SharedKeys):  # type: ignore[misc]
    source: values.Url
    dest: values.Folder | None = None
    mirrors: values.Urls = Field((), validation_alias="from")


class _TopTable(_SharedKeys):  # type: ignore[misc]
    """Its shared keys are defaults for every data set."""

    root: values.Folder | None = None
    export: values.WritableUrl | None = None
    metrics: values.Address | None = None
    share: values.Address | None = None
    share_url: values.PeerUrl | None = None
    share_rate: values.Rate | None = None
    share_certificate: values.File | None = None
    share_key: values.File | None = None
    datasets: dict[values.Name, _DatasetTable] = Field({})


_CAUSES = {
    "bool_type": "it must be true or false, without quotes.",
    "greater_than": "it must be above 0. Leave it out for the default.",
    "missing": "it is missing. Give the manifest's path or URL.",
    "string_type": (_TEXT := 'it must be text in quotes, such as "abc", and not empty.'),
    "string_pattern_mismatch": _TEXT,
    "dict_type": (_TABLE := 'it must be a table: a [datasets.NAME] line, then source = "URL".'),
    "model_type": _TABLE,
}


def load_config(
    path: str | os.PathLike[str], node: str | None = None, share_url: str | None = None
) -> Config:
    """Reads and checks a config. `node` and `share_url` go before the config's own."""
    file = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        node = node if node is None else values.require_name(node)
    except UsageError as error:
        raise UsageError(f"--node: {error}") from None
    try:
        document = values.read_toml(file)
        document["node"] = node or document.get("node", socket.gethostname())
        if share_url is not None:
            document.pop("share-url", None)
            document["share_url"] = share_url
        top = _TopTable.model_validate(document, context=file.parent)
        if not top.datasets:
            raise UsageError('it names no data set. Add [datasets.NAME] with source = "URL".')
        datasets = {name: _dataset(name, top, table) for name, table in top.datasets.items()}
        _require_apart(datasets)
        share = _share(top)
    except pydantic.ValidationError as invalid:
        causes = list(dict.fromkeys(map(_explain, invalid.errors())))
        raise UsageError(f"{file}:{bullets(causes) if causes[1:] else ' ' + causes[0]}") from None
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    return Config(top.node, datasets, top.export, share, top.metrics)


def _share(top: _TopTable) -> Share | None:
    if not top.share:
        if given := sorted(key for key in top.model_fields_set if key.startswith("share_")):
            raise UsageError(f'{given[0]}: it needs share = "HOST:PORT". Add that, or remove it.')
        return None
    if top.share_key and not top.share_certificate:
        raise UsageError("share_key: it needs share_certificate. Add that, or remove it.")
    return Share(top.share, top.share_url, top.share_rate, top.share_certificate, top.share_key)


def _dataset(name: str, top: _TopTable, own: _DatasetTable) -> Dataset:
    keys = {key: getattr(table, key) for table in (top, own) for key in table.model_fields_set}
    if not own.dest and not top.root:
        raise UsageError(f"datasets.{name}.dest: it is missing. Give it, or a root at the top.")
    if keys.get("dask") and keys.get("no_prefect"):
        raise UsageError(f"datasets.{name}.dask: it needs Prefect. Remove it, or no_prefect.")
    options = SyncOptions(mirrors=own.mirrors, **{key: keys[key] for key in keys.keys() & _OPTIONS})
    schedule, audit_schedule = (
        Schedule(keys[key], keys.get("timezone", UTC), keys.get("jitter")) if key in keys else None
        for key in ("cron", "audit_cron")
    )
    job = Job(own.source, own.dest or f"{top.root}/{name}", options)
    plain = keys.keys() & {"no_prefect", "on_demand", "audit_rate", "audit_while_held"}
    return Dataset(
        name, job, schedule, audit_schedule=audit_schedule, **{key: keys[key] for key in plain}
    )


def _explain(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors as the key, the cause and the next step."""
    path = [part for part in error["loc"] if isinstance(part, str) and part != "[key]"]
    cause = _CAUSES.get(error["type"]) or error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        cause = _unknown_key(path, error["input"])
    return f"{'.'.join(path)}: {cause}"


def _unknown_key(path: list[str], value: object) -> str:
    key, table = path[-1].replace("-", "_"), _DatasetTable if path[1:] else _TopTable
    known = sorted("from" if name == "mirrors" else name for name in table.model_fields)
    if key in known:
        return "it is given twice, with - and with _. Remove one."
    if path[1:] and isinstance(value, dict):
        return f'a name with a dot needs quotes, like [datasets."{".".join(path[1:])}"].'
    hint = f"The keys are {', '.join(known)}."
    if key in ("source", "dest", "from"):
        hint = "It belongs below a [datasets.NAME] line."
    elif path[1:] and key in _TopTable.model_fields:
        hint = "It belongs above the first [datasets.NAME] line."
    elif close := difflib.get_close_matches(key.lower(), known, 1):
        hint = f"Did you mean {close[0]}?"
    return f"there is no such key here. {hint}"


def _require_apart(datasets: Mapping[str, Dataset]) -> None:
    by_place = sorted((data.job.destination.root.parts, name) for name, data in datasets.items())
    for (outer, first), (inner, second) in itertools.pairwise(by_place):
        if inner[: len(outer)] == outer:
            relation = "is also" if inner == outer else "lies inside"
            raise UsageError(
                f"datasets.{second}.dest: {Path(*inner)} {relation} the folder of "
                f"datasets.{first}. Give each data set a folder of its own."
            )
