"""Refuses a folder whose manifest leaves data out, unless the user has chosen that."""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from stagein.errors import UsageError, bullets
from stagein.formats.mds import entries as mds_entries
from stagein.formats.mds.names import is_mds_file
from stagein.formats.names import name_of
from stagein.formats.registry import is_index
from stagein.formats.tokens import LENGTHS_ENDING
from stagein.formats.webdataset.indexes import TAR_ENDINGS, WIDS_INDEX
from stagein.manifest_kinds import traits_of
from stagein.manifests import checksums
from stagein.manifests.beside import Beside, Place
from stagein.model import STATE_FOLDER, Manifest
from stagein.paths import printable
from stagein.sources import join_url, redact
from stagein.spool import Keys, Spool, sorted_spool
from stagein.units import counted

_OTHER_SHARDS = (*TAR_ENDINGS, LENGTHS_ENDING, ".parquet")
_SIGNATURE = re.compile(r"(?s)(.+)\.(?:asc|gpg|sig|sign|minisig)")
# What publishers put beside their data and leave out of its list. The last are a BagIt bag's.
_NO_DATA = re.compile(
    r"(?i)(?:readme|licen[cs]e|copying|notice|citation|changelog)\b.*|_success"
    r"|(?:bagit|bag-info|fetch|tagmanifest-\w+)\.txt"
)


def require_nothing_left_out(
    manifest: Manifest, place: Place, beside: Beside, is_wanted: Callable[[str], bool]
) -> None:
    """Raises for the files of the folder that would not be staged, though `is_wanted`."""
    if not (others := Spool(filter(is_wanted, _data_in(manifest, place, beside)))):
        return
    staged = Keys(_names_in(manifest))
    unnamed = sorted_spool(name for name in others if name not in staged)
    if left_out := Spool(name for name, _ in groupby(unnamed)):
        named_by = place.names[0] if len(place.names) == 1 else "its checksum lists"
        way_to_all = _way_to_all(manifest, place, beside, left_out)
        raise UsageError(
            f"{redact(place.folder_url)} has {counted(len(left_out), 'file')} beyond {named_by}, "
            f"so the data set would be partial. {way_to_all} To leave them out, use --only or "
            f"--exclude, as in --exclude {shlex.quote(printable(left_out[0]))}:"
            + bullets(map(printable, left_out))
        )


def _data_in(manifest: Manifest, place: Place, beside: Beside) -> Iterator[str]:
    """The names that should be staged. Who names a manifest as SOURCE asks for no more than it."""
    traits = traits_of(manifest.kind)
    names: Iterator[str] = (stored.name for stored in beside.files)
    if traits.names_folders:
        names = (s.name for s in manifest.listing if name_of(s.name) not in place.names)
        names = filter(_is_data, names)
    elif place.is_source or not traits.must_name:
        return
    elif traits.must_name == "data":
        is_of_folder = checksums.FOLDER_LIST.fullmatch(place.names[0])
        # sync writes a wids index, and takes the hashes from this one.
        names = (name for name in names if name != WIDS_INDEX)
        names = filter(_is_data, names) if is_of_folder else names
    elif traits.must_name == "tars":
        names = (name for name in names if name.endswith(TAR_ENDINGS))
    else:
        names = _beside_mds(beside)
    # A folder that was staged here, as DEST may be, is a data set of its own.
    states = (stored.name.partition(f"/{STATE_FOLDER}/") for stored in beside.files)
    staged = tuple(
        {f"{above}/" for above, _, name in states if name.startswith(("receipt", "lock"))}
    )
    yield from (n for n in names if not (n.startswith(staged) or _is_hidden_or_a_list(n)))


def _beside_mds(beside: Beside) -> Iterator[str]:
    """Shards of other formats, and whatever a checksum list takes for a part of the data set.

    Which MDS shards belong to it is the index's to say: an update uploads new ones before it.
    """
    for stored in beside.files:
        is_sign = stored.name == WIDS_INDEX and not beside.is_listable  # of tars that are unseen
        if is_sign or stored.name.endswith(_OTHER_SHARDS):
            yield stored.name
    for line in beside.listed:
        if line.list_path.startswith(STATE_FOLDER):  # a catalog has every file
            yield from [line.path] * line.path.endswith(_OTHER_SHARDS)
        elif _is_data(line.path) and not is_index(line.path):
            yield line.path


def _is_data(path: str) -> bool:
    return not _NO_DATA.fullmatch(name_of(path))


def _is_hidden_or_a_list(path: str) -> bool:
    name = signed[1] if (signed := _SIGNATURE.fullmatch(name_of(path))) else name_of(path)
    return "/." in f"/{path}" or checksums.has_list_name(name)


def _names_in(manifest: Manifest) -> Iterator[str]:
    """An MDS shard counts in both of its forms."""
    for item in manifest.items:
        yield item.path
        if item.shard and item.shard.format == "mds":
            yield from mds_entries.paths_of(mds_entries.unpack(item.shard)[0] or {})


def _way_to_all(manifest: Manifest, place: Place, beside: Beside, paths: Sequence[str]) -> str:
    """An index that lacks shards of its own format must make way for one that has them all."""
    due = traits_of(manifest.kind).must_name
    is_stale = due == "tars" or (due == "other formats" and any(map(is_mds_file, paths)))
    without_index = f" --exclude {shlex.quote(place.names[0])}" * is_stale
    if beside.is_listable:
        return f"To stage all, use --no-manifest{without_index} on the folder."
    lists = (line.list_path for line in beside.listed if line.path == paths[0])
    if (name := next(lists, STATE_FOLDER)).startswith(STATE_FOLDER):
        return "To stage all, name the files in a URL list."
    url = redact(join_url(place.folder_url, name))
    return f"To stage all, give {url} as SOURCE{' with' * is_stale}{without_index}."
