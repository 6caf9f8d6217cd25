"""A source that lies in its own destination: as with `sync d d`, or through links."""

import os
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import lru_cache
from itertools import chain

from stagein.destination.originals import SourceFiles, read_originals
from stagein.errors import UsageError
from stagein.manifest_kinds import traits_of
from stagein.model import STATE_FOLDER, Copy, Item, Manifest
from stagein.sources.urls import LOCAL, protocol_of
from stagein.spool import Keys
from stagein.staging.job import Job


def source_files_in_dest(job: Job, whole: Manifest) -> SourceFiles:
    prefix = f"{job.destination.root}/"
    if not os.path.isdir(prefix) or not any(_names_in(prefix)):
        return SourceFiles()
    inside = (file for file in _source_files(job, whole) if file.startswith(prefix))
    read = Keys(file.removeprefix(prefix) for file in inside if os.path.lexists(file))
    earlier = read_originals(job.destination)
    if earlier and _is_manifest_in_dest(job):  # it tells which of its items are made or fetched
        named = Keys(item.path for item in whole.items)
        earlier = Keys(path for path in earlier if path not in named)
    return SourceFiles(read, Keys(chain(earlier, read)))


def is_its_own_source(job: Job, manifest: Manifest, item: Item) -> bool:
    """Whether the file in the item's place is the very object that would be copied there."""
    is_plain = item.sink == Copy() and len(item.objects) == 1
    for folder in _data_folders(job, manifest) if is_plain else ():
        with suppress(OSError):
            if (job.destination.root / item.path).samefile(f"{folder}/{item.objects[0].name}"):
                return True
    return False


def require_no_part_in_place(job: Job, whole: Manifest, chosen: Manifest, read: Set[str]) -> None:
    """Raises if the files that a part leaves out would stay among its own, as the source's."""
    names = Keys(item.path for item in (chosen.items if read else ()))
    if read and any(item.path in read and item.path not in names for item in whole.items):
        raise UsageError(
            f"{job.destination.root} is both SOURCE and DEST, so the files outside this part would "
            "stay where a job finds them: stagein never moves or deletes a source. Stage the part "
            "in another folder."
        )


def _names_in(folder: str) -> Iterator[str]:
    with os.scandir(folder) as children:
        yield from (child.name for child in children if child.name != STATE_FOLDER)


def _source_files(job: Job, whole: Manifest) -> Iterator[str]:
    """Where each really lies, behind any links."""
    if protocol_of(job.source) == LOCAL:
        manifest = os.path.realpath(job.source)
        if not os.path.isdir(manifest):
            yield manifest
        elif index := traits_of(whole.kind).own_index:
            yield f"{manifest}/{index}"
    real_folder = lru_cache(1024)(os.path.realpath)
    for top in _data_folders(job, whole):
        for stored in (stored for item in whole.items for stored in item.objects):
            folder, _, name = f"{top}/{stored.name}".rpartition("/")
            yield (file := f"{real_folder(folder)}/{name}")
            if os.path.islink(file):
                yield os.path.realpath(file)


def _data_folders(job: Job, whole: Manifest) -> list[str]:
    """Among several mirrors DEST is only a copy, unless the manifest lies there too."""
    is_a_copy = len(whole.data_urls) > 1 and not _is_manifest_in_dest(job)
    return [] if is_a_copy else [url for url in whole.data_urls if protocol_of(url) == LOCAL]


def _is_manifest_in_dest(job: Job) -> bool:
    is_local = protocol_of(job.source) == LOCAL
    return is_local and f"{os.path.realpath(job.source)}/".startswith(f"{job.destination.root}/")
