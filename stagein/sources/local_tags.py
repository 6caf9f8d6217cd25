"""What tells one version of a local file from another, on every machine that mounts it.

The mtime alone does not: `tar`, `rsync -t` and `--keep-mtimes` set it back. No program can set the
ctime. The inode tells apart two files that were written in the same tick of the clock. The device
is left out, since each client of one NFS server has its own.
"""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

# These number their files anew with each mount, or whenever the kernel has forgotten one.
_WITHOUT_LASTING_INODES = re.compile(r"fuse.*|virtiofs|9p|cifs|smb3|vfat|exfat")


def tag_of(status: os.stat_result) -> str:
    inode = status.st_ino if _has_lasting_inodes(status.st_dev) else 0
    return f"{status.st_mtime_ns}:{inode}:{status.st_nlink}:{status.st_ctime_ns}"


def is_same_version(one: str | None, other: str | None) -> bool:
    """For two looks within one run. A hard link that came or went moves the ctime, and no byte."""
    if one == other or not (one and other) or one.count(":") != 3 or other.count(":") != 3:
        return one == other
    (*file, links, _), (*other_file, other_links, _) = one.split(":"), other.split(":")
    return file == other_file and links != other_links


@cache
def _has_lasting_inodes(device: int) -> bool:
    with suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
        if found := re.search(
            rf"(?m)^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - (\S+)", mounts
        ):
            return not _WITHOUT_LASTING_INODES.fullmatch(found[1])
    return True
