"""A source that lies in its own destination, as with `sync d d`."""

import os
from collections.abc import Iterator, Set

from stagein.errors import UsageError
from stagein.model import Manifest
from stagein.shards.files import MDS_INDEX, WIDS_INDEX
from stagein.sources.urls import LOCAL, protocol_of
from stagein.spool import Keys
from stagein.staging.job import Job

_INDEX_OF_KIND = {"mds": MDS_INDEX, "wids": WIDS_INDEX}


def source_files_in_dest(job: Job, whole: Manifest) -> Set[str]:
    """The paths in DEST at which the manifest and its objects lie. Nearly always there are none."""
    prefix = f"{job.destination.root}/"
    inside = (file for file in _source_files(job, whole) if file.startswith(prefix))
    return Keys(file.removeprefix(prefix) for file in inside if os.path.lexists(file))


def require_no_part_in_place(job: Job, whole: Manifest, chosen: Manifest) -> None:
    """Raises if the files that a part leaves out would stay among its own, as the source's."""
    root = job.destination.root
    if len(chosen.items) < len(whole.items) and str(root) in _data_folders(job, whole):
        raise UsageError(
            f"{root} is both SOURCE and DEST, so the files outside this part would stay where a "
            "job finds them: stagein never moves or deletes a source. Stage the part in another "
            "folder."
        )


def _source_files(job: Job, whole: Manifest) -> Iterator[str]:
    if protocol_of(job.source) == LOCAL:
        manifest = os.path.realpath(job.source)
        if not os.path.isdir(manifest):
            yield manifest
        elif whole.kind in _INDEX_OF_KIND:
            yield f"{manifest}/{_INDEX_OF_KIND[whole.kind]}"
    for folder in _data_folders(job, whole):
        names = (stored.name for item in whole.items for stored in item.objects)
        yield from (os.path.normpath(f"{folder}/{name}") for name in names)


def _data_folders(job: Job, whole: Manifest) -> list[str]:
    """Those in or above DEST. None if there is another mirror, since DEST is then only a copy."""
    root = job.destination.root
    folders = [os.path.realpath(url) for url in whole.data_urls if protocol_of(url) == LOCAL]
    near = [f for f in folders if os.path.commonpath([f, root]) in (f, str(root))]
    return near if len(near) == len(whole.data_urls) else []
