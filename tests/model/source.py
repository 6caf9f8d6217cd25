"""The model of the source: one folder that is edited, and the ways in which it is offered."""

import itertools
import json
from dataclasses import dataclass, replace
from typing import NamedTuple

from tests.model import commands
from tests.model.folders import collide, delete, files_in, matches, write, write_unnoticed
from tests.model.formats import FORMAT_OF, Entry, Files, is_index, shards_in
from tests.support.faulty import FileServer
from tests.support.make_shards import sha256


class Item(NamedTuple):
    """What a glob or a share takes or leaves as a whole."""

    name: str
    files: Files
    other_names: tuple[str, ...] = ()

    def is_named(self, glob):
        return any(matches(name, glob) for name in (self.name, *self.other_names))


@dataclass(frozen=True)
class Offer:
    """What a SOURCE holds at one time."""

    url: str
    options: dict  # what `sync` needs to read it
    entries: dict[str, Entry]
    edition: int  # the same number means that nothing was even written again
    tarred: str | None = None  # the folder of `pack --tar`
    is_staged: bool = False  # then it is copied as it is
    misordered: bool = False  # a join's parts are right, and their order is not

    def items(self, extract=None):
        items, tarred = [], {}
        for name, entry in self.entries.items():
            if entry.members and matches(name, extract):
                items.append(Item(name, entry.members, tuple(entry.files)))
            elif matches(name, self.tarred):
                tarred |= entry.files
            else:
                items += [Item(path, {path: content}) for path, content in entry.files.items()]
        return items + [Item(f"{self.tarred}.tar", tarred, (self.tarred,))] * bool(tarred)

    @property
    def files(self):
        return files_of(self.entries.values())

    @property
    def paths(self):
        """All that it can stage, with or without --extract."""
        return self.files.keys() | files_of(self.items(extract="*")).keys()


def files_of(items):
    """Without an index that lists a shard which is left out: `sync` writes one that fits."""
    files = {path: content for item in items for path, content in item.files.items()}
    return {
        path: content
        for path, content in files.items()
        if not is_index(path) or shards_in(path, content) <= files.keys()
    }


class Server(FileServer):
    """Its ETags follow the content, since no client could see past one that stays the same."""

    def reply_to(self, request, handler):
        reply = super().reply_to(request, handler)
        if "etag" in reply.headers:
            digest = sha256((self.folder / request.name).read_bytes())
            reply.headers["etag"] = f'"{digest[:20]}"'
        return reply


class Source:
    def __init__(self, root, server, in_place):
        self.root, self.folder, self.server = root, root / "data", server
        self.out, self.peer = root / "out", root / "peer"
        self.lists = self.folder if in_place else root
        self.entries, self.edition, self._seeds = {}, 0, itertools.count(1)
        self.packed = self.copied = None  # the offers of `out` and `peer`
        self.pack_options = {}  # what `out` remembers
        self._unfinished = {}  # options of a pack that stopped, which the next is given again
        server.folder = self.folder

    def put(self, name, size, seed=None):
        """Adds or changes an entry. It takes the place of a file or folder that is in its way."""
        entries = {other: e for other, e in self.entries.items() if not collide(name, other)}
        self._become(entries | {name: FORMAT_OF[name](name, seed or next(self._seeds), size)})

    def change_unnoticed(self, name):
        entry = FORMAT_OF[name](name, next(self._seeds), self.entries[name].size)
        self._become(self.entries | {name: entry}, write_unnoticed)

    def write_again(self, name):
        """The same bytes, with a new mtime."""
        for path, content in self.entries[name].files.items():
            write(self.folder / path, content)
        self.edition += 1

    def drop(self, name):
        self._become({other: entry for other, entry in self.entries.items() if other != name})

    def _become(self, entries, write_file=write):
        old, new = files_of(self.entries.values()), files_of(entries.values())
        for path in old.keys() - new.keys():
            delete(self.folder, path)
        for path, content in new.items() - old.items():
            write_file(self.folder / path, content)
        self.entries, self.edition = entries, self.edition + 1
        self._write_lists(dict(sorted(new.items())))

    def _write_lists(self, files):
        stated = {
            path: {"bytes": len(data), "sha256": sha256(data)} for path, data in files.items()
        }
        (self.lists / "manifest.json").write_text(json.dumps({"files": stated}))
        sums = (f"{stated[path]['sha256']}  {path}\n" for path in files)
        (self.lists / "SHA256SUMS").write_text("".join(sums))
        urls = (f"{self.server.url}/{path}\n  out={path}\n" for path in files)
        (self.root / "urls.txt").write_text("".join(urls))

    def paths(self):
        lists = self.lists / "SHA256SUMS", self.lists / "manifest.json"
        return [*lists, *(self.folder / path for path in files_of(self.entries.values()))]

    def on_disk(self):
        """Every byte that a sync reads, and must leave alone."""
        own = {path: path.is_file() and path.read_bytes() for path in self.paths()}
        return own, files_in(self.out), files_in(self.peer)

    def _offer(self, url, **options):
        return Offer(str(url), options, self.entries, self.edition)

    def as_folder(self):
        return self._offer(self.folder, no_manifest=True)

    def as_checksum_list(self):
        return self._offer(self.lists / "SHA256SUMS", mirrors=str(self.folder))

    def as_manifest(self):
        return self._offer(self.lists, mirrors=str(self.folder))

    def as_url_list(self):
        return self._offer(self.root / "urls.txt")

    def in_place(self, kind):
        """As in `sync d d`."""
        return self._offer(self.folder / "SHA256SUMS" if "list" in kind else self.folder)

    def as_pack(self):
        if not self.packed:
            self.pack({})
        return self.packed

    def as_staged_folder(self):
        if not self.copied:
            self.stage_peer()
        return self.copied

    def offers(self):
        """What each SOURCE holds now."""
        lists = self.as_checksum_list(), self.as_manifest(), self.as_url_list()
        return [self.as_folder(), *lists, self.packed, self.copied]

    def stage_peer(self):
        answer = commands.run(commands.sync, self.folder, self.peer, no_manifest=True, prune=True)
        assert answer.outcome == commands.OK, answer
        self.copied = replace(self._offer(self.peer), is_staged=True)

    def pack(self, options, kill=None):
        """Packs the folder to `out`, and returns the answer."""
        options = self._unfinished | options
        remembered = self.pack_options | {k: options[k] for k in ("tar", "exclude") if k in options}
        tarred, exclude = remembered.get("tar"), remembered.get("exclude")
        entries = {name: e for name, e in self.entries.items() if not matches(name, exclude)}
        offer = replace(self._offer(self.out), entries=entries, tarred=tarred)
        is_unrelated = self.packed and offer.files.keys().isdisjoint(self.packed.files)
        must_fail = is_unrelated and not options.get("overwrite")
        has_tarred = any(matches(name, tarred) for name in entries)
        may_fail = must_fail or not entries or (tarred and not has_tarred)

        if self.packed and self.packed.misordered:
            self.swap_parts()
        before = self._manifest()
        answer = commands.run(commands.pack, str(self.folder), str(self.out), kill=kill, **options)
        assert may_fail or answer.outcome in (commands.OK, commands.KILLED), answer
        if answer.outcome == commands.OK or self._manifest() != before:
            assert not must_fail, "pack replaced a data set with an unrelated one"
            self.packed, self.pack_options, self._unfinished = offer, remembered, {}
        elif "exclude" in options:  # it may be remembered already, or not yet
            self._unfinished = {"exclude": options["exclude"]}
        return answer

    def swap_parts(self):
        """Swaps two parts of a join in the manifest, or back. Returns its bytes now and before."""
        manifest = json.loads(self._manifest())
        for name, join in sorted(manifest.get("joins", {}).items()):
            parts = [(self.out / part).read_bytes() for part in join["parts"]]
            if name.endswith(".jsonl") and len(parts) > 2:
                join["parts"][:2] = join["parts"][1::-1]
                (self.out / "manifest.json").write_text(json.dumps(manifest))
                self.packed = replace(self.packed, misordered=not self.packed.misordered)
                return b"".join([parts[1], parts[0], *parts[2:]]), b"".join(parts)
        return None

    def _manifest(self):
        return (self.out / "manifest.json").exists() and (self.out / "manifest.json").read_bytes()


KINDS = {
    "folder": Source.as_folder,
    "pack": Source.as_pack,
    "checksum list": Source.as_checksum_list,
    "manifest": Source.as_manifest,
    "URL list": Source.as_url_list,
    "staged folder": Source.as_staged_folder,
}
