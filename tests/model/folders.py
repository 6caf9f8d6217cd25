"""Folders as dicts from path to bytes."""

import os
from fnmatch import fnmatchcase
from pathlib import Path


def names_in(folder):
    """Every path below `folder`, as a job's recursive search finds it."""
    return [
        os.path.join(parent, name)[len(str(folder)) + 1 :]
        for parent, folders, files in os.walk(folder, followlinks=True)
        for name in folders + files
    ]


def files_in(folder):
    """All but those in `.stagein`."""
    files = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = set(folders) - {".stagein"}
        for name in names:
            path = os.path.join(parent, name)
            if os.path.exists(path):
                files[path[len(str(folder)) + 1 :]] = Path(path).read_bytes()
    return files


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def write_unnoticed(file, content):
    """Changes a file in place, and leaves its mtime as it was."""
    before = file.stat()
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def delete(folder, path):
    """With the folders that it leaves empty."""
    (folder / path).unlink()
    for parent in Path(path).parents[:-1]:
        if not any((folder / parent).iterdir()):
            (folder / parent).rmdir()


def collide(one, other):
    """Whether two files cannot both exist."""
    return f"{one}/".startswith(f"{other}/") or other.startswith(f"{one}/")


def matches(path, glob):
    """A glob matches a path or a folder above it. None matches nothing."""
    return glob is not None and (fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*"))
