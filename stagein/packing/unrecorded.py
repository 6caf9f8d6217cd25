"""Finds signs of an --exclude that a pack of format 1 was given, since OUT has no record of it."""

from collections import Counter
from collections.abc import Iterator

from stagein.errors import DestinationError, bullets
from stagein.packing.bundles import Bundles
from stagein.packing.contents import Contents
from stagein.packing.layout import contains
from stagein.packing.log import PackLog
from stagein.packing.manifest import PackManifest, tarred_folder
from stagein.packing.overwrites import has_seen
from stagein.paths import printable


def require_nothing_was_excluded(
    contents: Contents, bundles: Bundles, previous: PackManifest, log: PackLog
) -> None:
    """Raises if OUT was last packed from this very folder, and lacks files that it had then."""
    logged = ((log.objects.get(next(iter(one.objects))), one.made_from) for one in bundles)
    is_same_folder = any(entry and entry.made_from == made_from for entry, made_from in logged)
    is_all_tarred = len(previous.tarballs) == len(previous.items)  # so the log cannot tell
    if not ((is_same_folder or is_all_tarred) and has_seen(previous, log)):
        return
    if listed := bullets(map(printable, _passed_over(contents, bundles, previous, log.written_at))):
        raise DestinationError(
            "The last pack seems to have left these out, and its release kept no record of "
            f"--exclude. Give each --exclude once more, or --no-exclude to pack them:{listed}"
        )


def _passed_over(
    contents: Contents, bundles: Bundles, previous: PackManifest, packed_at: int
) -> Iterator[str]:
    def tar_folder(path: str) -> str | None:
        return next((folder for folder in previous.cuts if contains(folder, path)), None)

    for file in (bundle.file for bundle in bundles if bundle.path not in previous.part_names):
        if file and file.changed_at < packed_at and tar_folder(file.path) is None:
            yield file.path
    # A manifest does not name a tarball's members, but it counts them.
    old = (node for node in contents.entries if node.stamp and node.changed_at < packed_at)
    surplus = Counter(tar_folder(node.path) for node in old)
    for item in previous.tarballs.values():
        surplus[tarred_folder(item)] -= previous.files_in(item) or 0
    yield from (f"some files in {folder or '.'}" for folder in previous.cuts if surplus[folder] > 0)
