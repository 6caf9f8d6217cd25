"""What users and disks do to DEST.

Each edit and each rot has bytes of its own, by which it is known wherever stagein moves it.
"""

import itertools
import os

from tests.model.folders import collide, files_in, write, write_unnoticed


class Mishaps:
    def __init__(self, folder):
        self.folder, self._serials = folder, itertools.count(1)
        self.own = set()  # all that users have written
        self.rotten = {}  # each rotten content, and what it was before
        self.misjoined = set()  # wrong from the start, so that only a sha256 shows it
        self.reported = set()  # the contents that an audit has called damaged

    def _altered(self, path):
        content, mark = (self.folder / path).read_bytes(), b"<%d>" % next(self._serials)
        middle = len(content) // 2
        return content[:middle] + mark + content[middle + len(mark) :]

    def rot(self, path):
        content = self._altered(path)
        self.rotten[content] = (self.folder / path).read_bytes()
        write_unnoticed(self.folder / path, content)

    def misjoin(self, wrong, right):
        self.rotten[wrong] = right
        self.misjoined.add(wrong)

    def edit(self, path, how):
        content = self._altered(path) + b"more" * (how == "append")
        if how == "save as new":
            self.delete(path)
        write(self.folder / path, content)
        self.own.add(content)
        self.touch(path)

    def touch(self, path):
        """By whole seconds, since the clock may not have moved since the file was written."""
        later = (self.folder / path).stat().st_mtime_ns + next(self._serials) * 10**9
        os.utime(self.folder / path, ns=(later, later))

    def delete(self, path):
        (self.folder / path).unlink()

    def add(self, path):
        if (self.folder / path).exists() or any(collide(path, p) for p in files_in(self.folder)):
            return "no room"
        content = b"a user's file %d" % next(self._serials)
        write(self.folder / path, content)
        self.own.add(content)
        return "added"

    @property
    def altered(self):
        return self.own | self.rotten.keys()

    def is_unseen_rot(self, content, of):
        return self.rotten.get(content) == of and content not in self.reported
