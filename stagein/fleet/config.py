"""A node's config: the only place that says what the node may read and write."""

import difflib
import itertools
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from datetime import UTC
from pathlib import Path
from typing import Any

from stagein.destination.layout import Destination
from stagein.errors import UsageError
from stagein.fleet import config_values as values
from stagein.fleet.schedule import Schedule, parse_cron
from stagein.sources import absolute_url, redact
from stagein.sources.urls import HUB, WEB, protocol_of
from stagein.staging.job import Job, SyncOptions

Readers = Mapping[str, Callable[[object], Any]]

# At the top of the file, these are defaults for every data set.
_SHARED_KEYS: Readers = {
    **{option.name: values.flag for option in fields(SyncOptions) if option.type is bool},
    "node": values.name,
    "only": values.texts,
    "mutable": values.texts,
    "min_free": values.size,
    "limit_rate": values.rate,
    "stall_timeout": values.timeout,
    "no_prefect": values.flag,
    "dask": values.text,
    "cron": lambda value: parse_cron(values.text(value)),
    "timezone": values.zone,
    "jitter": values.seconds,
}


@dataclass(frozen=True)
class Dataset:
    name: str
    job: Job
    schedule: Schedule | None = None
    dask: str | None = field(default=None, repr=False)
    no_prefect: bool = False

    def with_force(self, force: bool) -> "Dataset":
        options = replace(self.job.options, force=force)
        return replace(self, job=Job(self.job.source, self.job.destination.root, options))


@dataclass(frozen=True)
class Config:
    node: str
    datasets: Mapping[str, Dataset]  # in the file's order
    export: str | None = field(default=None, repr=False)


def load_config(path: str | os.PathLike[str], node: str | None = None) -> Config:
    """Relative paths start at the config's folder. `node` goes before the config's own."""
    file = Path(os.path.abspath(os.path.expanduser(path)))
    if node is not None:
        with _about("--node"):
            values.name(node)
    with _about(str(file)):
        return _config(values.read_toml(file), file.parent, node)


def _config(document: dict[str, Any], folder: Path, node: str | None) -> Config:
    def url(value: object) -> str:
        text = values.text(value)
        return absolute_url(text if "://" in text else str(folder / os.path.expanduser(text)))

    def local(value: object) -> Path:
        text = values.text(value)
        return Destination.at(text if "://" in text else url(text)).root

    top_keys = {"root": local, "export": lambda value: _writable(url(value)), "datasets": _table}
    own_keys = {
        "source": url,
        "dest": local,
        "from": lambda value: tuple(map(url, values.texts(value))),
    }
    top = _read(document, {**_SHARED_KEYS, **top_keys}, "")
    with _about("node"):
        top["node"] = values.name(node or top.get("node") or socket.gethostname())
    if not top.get("datasets"):
        raise UsageError('it names no data set. Add [datasets.NAME] with source = "URL".')
    datasets = {}
    for name, table in top["datasets"].items():
        with _about(f"datasets.{name}"):
            values.name(name)
            _table(table)
        own = _read(table, {**_SHARED_KEYS, **own_keys}, f"datasets.{name}.")
        datasets[name] = _dataset(name, top | own)
    _require_apart(datasets)
    return Config(top["node"], datasets, top.get("export"))


def _read(table: dict[str, Any], readers: Readers, prefix: str) -> dict[str, Any]:
    read: dict[str, Any] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        with _about(prefix + written):
            if key not in readers and prefix and isinstance(value, dict):
                name = prefix.removeprefix("datasets.") + written
                raise UsageError(f'a name with a dot needs quotes, like [datasets."{name}"].')
            if key not in readers:
                raise UsageError(f"there is no such key here. {_hint(key, readers)}")
            if key in read:
                raise UsageError("it is given twice, with - and with _. Remove one.")
            read[key] = readers[key](value)
    return read


def _hint(key: str, readers: Readers) -> str:
    if key in ("source", "dest", "from"):
        return "It belongs below a [datasets.NAME] line."
    if key in ("root", "export"):
        return "It belongs above the first [datasets.NAME] line."
    if close := difflib.get_close_matches(key.lower(), readers, 1):
        return f"Did you mean {close[0]}?"
    return f"The keys are {', '.join(sorted(readers))}."


def _dataset(name: str, keys: dict[str, Any]) -> Dataset:
    if "source" not in keys:
        raise UsageError(f"datasets.{name}.source: it is missing. Give the manifest's path or URL.")
    if "dest" not in keys and "root" not in keys:
        raise UsageError(f"datasets.{name}.dest: it is missing. Give it, or a root at the top.")
    if keys.get("dask") and keys.get("no_prefect"):
        raise UsageError(f"datasets.{name}.dask: it needs Prefect. Remove it, or no_prefect.")
    given = {
        option.name: keys[option.name] for option in fields(SyncOptions) if option.name in keys
    }
    options = SyncOptions(mirrors=keys.get("from", ()), **given)
    schedule = None
    if "cron" in keys:
        schedule = Schedule(keys["cron"], keys.get("timezone", UTC), keys.get("jitter"))
    job = Job(keys["source"], keys.get("dest") or keys["root"] / name, options)
    return Dataset(name, job, schedule, keys.get("dask"), keys.get("no_prefect", False))


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError('it must be a table: a [datasets.NAME] line, then source = "URL".')
    return value


def _writable(url: str) -> str:
    if protocol_of(url) in (*WEB, HUB):
        raise UsageError(f"{redact(url)} cannot take the catalogs. Use a folder or an s3:// URL.")
    return url


def _require_apart(datasets: Mapping[str, Dataset]) -> None:
    by_place = sorted((data.job.destination.root.parts, name) for name, data in datasets.items())
    for (outer, first), (inner, second) in itertools.pairwise(by_place):
        if inner[: len(outer)] == outer:
            relation = "is also" if inner == outer else "lies inside"
            raise UsageError(
                f"datasets.{second}.dest: {Path(*inner)} {relation} the folder of "
                f"datasets.{first}. Give each data set a folder of its own."
            )


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from None
