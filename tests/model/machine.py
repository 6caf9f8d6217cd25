"""The steps that Hypothesis chooses from, and what must hold after each."""

import os
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.model import commands
from tests.model.destination import Destination
from tests.model.formats import FORMAT_OF, FORMATS
from tests.model.source import KINDS, Server, Source

GLOBS = ("train", "*.jsonl", "shards", "archives", "mds", "x")
OPTIONS = {
    "keep_previous": [True],
    "prune": [True],
    "extract": ["archives/*"],
    "only": GLOBS,
    "exclude": GLOBS,
    "split": ["0/2", "1/2"],
    "first": GLOBS,
    "force": [True],
    "overwrite": [True],
    "replace": [True],
    "verify": ["parts", "all"],
    "expect": ["offered", "staged", "abandoned", "unknown"],
    "mutable": ["notes", "*.jsonl"],
    "keep_mtimes": [True],
}
PACK_OPTIONS = {
    "tar": ["train", "shards"],
    "part_bytes": [700, 4000],
    "exclude": ["private"],
    "keep_old": [0],
    "overwrite": [True],
}
OWN_FILES = ("mine.jsonl", "train/mine.txt", "x/mine.txt", "archives/one/mine.jpg", "a.jsonl", "x")
COUNTS = Counter()  # of each rule and outcome, over all runs in this process


def some_of(options):
    one = st.sampled_from(list(options)).flatmap(
        lambda name: st.tuples(st.just(name), st.sampled_from(options[name]))
    )
    return st.lists(one, max_size=4).map(dict)


names, sizes = st.sampled_from(list(FORMAT_OF)), st.integers(1, 3)
places = st.integers(0, 11)  # counts through whatever files there are
kinds = st.sampled_from(list(KINDS))
kills = st.sampled_from(range(1, 90))
maybe_kills = st.sampled_from([None] * 90 + list(range(1, 45)))
edits = st.one_of(
    st.tuples(st.just("put"), names, sizes),
    st.tuples(st.sampled_from(["change", "change_unnoticed", "write_again", "drop"]), places),
    st.tuples(st.sampled_from(["rename", "copy"]), places, places),
)
is_apart = precondition(lambda self: not self.is_in_place)
has_files = precondition(lambda self: not self.is_in_place and self.dest.staged_files())


def not_after(name):
    """Hypothesis likes to repeat a simple rule, and these show nothing new the second time."""
    return precondition(lambda self: self.last != name)


def pick(choices, place):
    return sorted(choices)[place % len(choices)]


class Staging(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.resources, self.last = ExitStack(), None
        self.root = Path(self.resources.enter_context(tempfile.TemporaryDirectory())).resolve()
        os.environ["XDG_CACHE_HOME"] = str(self.root / "cache")

    def teardown(self):
        self.resources.close()

    def count(self, name, outcome=""):
        COUNTS[name, outcome] += 1
        self.last = self.last if name.startswith(" ") else name

    @initialize(
        entries=st.dictionaries(names, sizes, min_size=7, max_size=12),
        kind=st.sampled_from([*KINDS, "pack", "in place"]),
        pack_options=some_of(PACK_OPTIONS),
        options=some_of(OPTIONS),
        kill=maybe_kills,
    )
    def begin(self, entries, kind, pack_options, options, kill):
        self.is_in_place, self.kind, self.options = kind == "in place", kind, {}
        self.source = Source(self.root, self.resources.enter_context(Server("")), self.is_in_place)
        folder = self.source.folder if self.is_in_place else self.root / "dest"
        self.dest = Destination(folder, self.source)
        self.resources.callback(self.dest.release)
        for name, size in entries.items():
            self.source.put(name, size)
        if kind == "pack":
            self.source.pack(pack_options)
        self.count("begin", self._sync(kind, options, kill))

    # The source

    @rule(edit=edits)
    def edit_source(self, edit):
        self._edit(*edit)
        self.count("edit_source", edit[0])

    def _edit(self, how, *where):
        source = self.source
        name = where[0] if how == "put" else pick(source.entries, where[0])
        if how == "put":
            source.put(*where)
        elif how == "change":
            source.put(name, source.entries[name].size % 3 + 1)
        elif how in ("change_unnoticed", "write_again"):
            getattr(source, how)(name)
        elif how in ("rename", "copy"):
            entry, other = source.entries[name], pick(FORMATS[FORMAT_OF[name]], where[1])
            source.put(other, entry.size, entry.seed)
            if how == "rename" and other != name:
                source.drop(name)
        elif len(source.entries) > 1:
            source.drop(name)
        if self.is_in_place:
            self.dest.edited_in_place(is_unnoticed=how == "change_unnoticed")

    @is_apart
    @rule(options=some_of(PACK_OPTIONS), kill=maybe_kills)
    def pack(self, options, kill):
        self.count("pack", self.source.pack(options, kill).outcome)

    @precondition(lambda self: self.source.packed and not self.source.packed.misordered)
    @rule(options=some_of(OPTIONS))
    def sync_a_misordered_join(self, options):
        if swapped := self.source.swap_parts():
            self.dest.mishaps.misjoin(*swapped)
        self.count("sync_a_misordered_join", self._sync("pack", options | {"verify": "parts"}))

    # Syncs. There are several rules, since Hypothesis leaves some out of each run.

    def _sync(self, kind, options, kill=None):
        offer = self.source.in_place(kind) if self.is_in_place else KINDS[kind](self.source)
        outcome = self.dest.sync(offer, options, kill)
        if outcome in (commands.OK, commands.KILLED, "Held"):
            self.kind = kind
            self.options = {k: v for k, v in options.items() if k not in ("expect", "force")}
        for name in ("in place" if self.is_in_place else kind, *(f"--{o}" for o in options)):
            self.count(f"  sync with {name}", outcome)
        return outcome

    @rule(kind=kinds, options=some_of(OPTIONS))
    def sync(self, kind, options):
        self.count("sync", self._sync(kind, options))

    @rule(options=some_of(OPTIONS))
    def sync_with_other_options(self, options):
        self.count("sync_with_other_options", self._sync(self.kind, options))

    @not_after("sync_again")
    @rule()
    def sync_again(self):
        self.count("sync_again", self._sync(self.kind, self.options))

    @rule(options=some_of(OPTIONS), kill=kills)
    def killed_sync(self, options, kill):
        self.count("killed_sync", self._sync(self.kind, self.options | options, kill))

    @rule(edit=edits, keep_previous=st.booleans(), kill=maybe_kills)
    def update(self, edit, keep_previous, kill):
        self.count("update", self._update(edit, keep_previous, kill))

    def _update(self, edit, keep_previous, kill=None):
        """An edit reaches the SOURCE that was used last, and then DEST."""
        self._edit(*edit)
        if self.kind == "pack" and not self.is_in_place:
            self.source.pack({})
        elif self.kind == "staged folder" and not self.is_in_place:
            self.source.stage_peer()
        return self._sync(self.kind, self.options | {"keep_previous": keep_previous}, kill)

    # The other commands

    @rule(edit=edits, kill=maybe_kills)
    def update_and_roll_back(self, edit, kill):
        self._update(edit, keep_previous=True)
        self.dest.look()
        self.count("update_and_roll_back", self.dest.rollback(False, kill))

    @not_after("rollback")
    @rule(overwrite=st.booleans(), kill=maybe_kills)
    def rollback(self, overwrite, kill):
        self.count("rollback", self.dest.rollback(overwrite, kill))

    @rule(sha256=st.booleans(), repair=st.booleans(), kill=maybe_kills)
    def audit(self, sha256, repair, kill):
        self.count("repair" if repair else "audit", self.dest.audit(sha256, repair, kill))

    @precondition(lambda self: self.dest.staged_files())
    @rule(previous=st.booleans(), kill=maybe_kills)
    def remove(self, previous, kill):
        self.count("remove --previous" if previous else "remove", self.dest.remove(previous, kill))

    @not_after("hold")
    @rule()
    def start_or_end_a_job(self):
        self.count("hold", self.dest.release() if self.dest.job else self.dest.hold())

    # What happens to DEST behind stagein's back

    @has_files
    @rule(place=places, is_audited=st.booleans())
    def rot(self, place, is_audited):
        self.dest.mishaps.rot(pick(self.dest.staged_files(), place))
        self.count("rot", self.dest.audit() if is_audited else "unseen")

    @has_files
    @rule(place=places, how=st.sampled_from(["append", "same size", "save as new"]))
    def edit_by_hand(self, place, how):
        self.dest.mishaps.edit(pick(self.dest.staged_files(), place), how)
        self.dest.disturb()
        self.count("edit_by_hand", how)

    @has_files
    @rule(place=places, how=st.sampled_from(["touch", "touch all", "delete"]))
    def purge(self, place, how):
        paths = self.dest.staged_files()
        for path in paths if how == "touch all" else [pick(paths, place)]:
            (self.dest.mishaps.delete if how == "delete" else self.dest.mishaps.touch)(path)
        self.dest.disturb()
        self.count("purge", how)

    @is_apart
    @not_after("add_own_file")
    @rule(path=st.sampled_from(OWN_FILES))
    def add_own_file(self, path):
        self.count("add_own_file", self.dest.mishaps.add(path))

    @invariant()
    def dest_is_as_the_model_says(self):
        self.count("  check after a step", self.dest.look())
