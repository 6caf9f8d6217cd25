"""Which members and links an archive may hold. Each rule raises ValueError with its reason."""

from collections.abc import Callable

from stagein.model import STATE_FOLDER
from stagein.paths import clean_path, printable

MAX_LINK_BYTES = 4095


def place(folder: str, name: str) -> str:
    """The path in the destination of a member that is unpacked into `folder`."""
    return clean_path(f"{folder}/{name}" if folder and not name.startswith("/") else name)


def check_outside_top(path: str, is_folder: bool, top: str) -> None:
    """For a path that is not under `top`: only the folders down to it, and macOS's litter."""
    parent, slash, base = path.rpartition("/")
    if base.startswith("._") and path != top:
        path, is_folder = clean_path(parent + slash + base[2:]), True
    if not (path == top or (is_folder and (not path or top.startswith(f"{path}/")))):
        raise ValueError(f"lies outside {printable(top)}/, so the manifest's `top` disagrees")


def check_link(path: str, target: str, is_real_folder: Callable[[str], bool]) -> None:
    """A link that passes stays in the destination wherever the links on its way lead.

    Going down is safe, because every link on the way has passed too. Going up is safe only from
    a place that is known, so no link may come before it.
    """
    if "\0" in target or not 0 < len(target.encode(errors="surrogateescape")) <= MAX_LINK_BYTES:
        raise ValueError("is a link with an empty, overlong or malformed target")
    link = f"is a link to {printable(target)}"
    if target.startswith("/"):
        raise ValueError(f"{link}, which leaves the destination")
    here = path.split("/")[:-1]
    known = len(here)
    for part in target.split("/"):
        if part == ".." or part.lower() == STATE_FOLDER:
            if not here:
                where = "leaves the destination" if part == ".." else f"lies in {STATE_FOLDER}/"
                raise ValueError(f"{link}, which {where}")
            if len(here) > known and not is_real_folder(before := "/".join(here)):
                raise ValueError(
                    f"{link}, which may leave the destination: "
                    f"{printable(before)} is no folder of this archive"
                )
            known = len(here)
        if part == "..":
            here.pop()
            known = len(here)
        elif part not in ("", "."):
            here.append(part)
