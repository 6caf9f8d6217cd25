"""DEST beside its model: runs each command, and keeps the states that fit what is seen."""

from contextlib import ExitStack
from dataclasses import replace

import stagein
from tests.model import commands, invariants, states
from tests.model.commands import KILLED, OK
from tests.model.folders import files_in
from tests.model.formats import is_index
from tests.model.mishaps import Mishaps
from tests.model.states import REFUSED, Scene, State


class Destination:
    def __init__(self, folder, source):
        self.folder, self.source, self.is_in_place = folder, source, folder == source.folder
        self.states, self.tree, self.job = [State()], {}, None
        self.mishaps, self.is_forced = Mishaps(folder), False
        self.versions = {}  # the files of each `version` that stagein has named

    def sync(self, offer, options, kill):
        request = states.request_for(offer, options, no_share if self.is_in_place else share_of)
        if "expect" in options:
            name = self._version_to_expect(options["expect"], request)
            request = request._replace(expected=self.versions.get(name, {}))
            options = options | {"expect": name}
        self.is_forced |= "force" in options
        is_first_stage = request.first and any(not state.staged for state in self.states)
        answer = self._run(
            lambda state, scene: states.sync(state, scene, request),
            lambda: commands.run(
                commands.sync, offer.url, self.folder, kill=kill, **offer.options, **options
            ),
            halfway=[State(request.first)] if is_first_stage else [],
        )
        if answer.outcome == OK and not self.job and "force" in options:
            self.is_forced = False
        if answer.outcome == OK and options.get("verify") == "all" and request.chosen:
            proven = {self.tree.get(path) for path in request.chosen.files}
            is_of_offer = all(state.staged.offer == offer for state in self.states)
            assert not (is_of_offer and proven & self.mishaps.misjoined), "a join is not proven"
        return self._published(answer)

    def _version_to_expect(self, which, request):
        state = self.states[0]
        named = {"offered": request.chosen, "staged": state.staged, "abandoned": state.abandoned}
        if not (version := named.get(which)):
            return "0123456789ab"
        if which == "offered" and not self.is_in_place:
            choice = version.offer.options | version.part | {"extract": version.extract}
            if name := commands.run(commands.plan, version.offer.url, **choice).version:
                self._name(name, version)
        known = (name for name, files in self.versions.items() if files == version.files)
        return next(known, "0123456789ab")

    def rollback(self, overwrite, kill):
        answer = self._run(
            lambda state, scene: states.rollback(state, scene, overwrite),
            lambda: commands.run(commands.rollback, self.folder, overwrite=overwrite, kill=kill),
        )
        return self._published(answer)

    def _published(self, answer):
        if answer.outcome == OK:
            self._change_states(is_disturbed=False, is_cut_off=False)
            self.look()
            self._name(answer.version, self.states[0].staged)
        return answer.outcome

    def audit(self, sha256=False, repair=False, kill=None):
        offers = self.source.offers() if repair else None
        before, was_cut_off = files_in(self.folder), self._may_be_cut_off
        answer = self._run(
            lambda state, scene: states.audit(state, scene, offers),
            lambda: commands.run(
                commands.audit, self.folder, sha256=sha256, repair=repair, kill=kill
            ),
        )
        if answer.outcome != OK:
            return answer.outcome
        self.mishaps.reported |= {self.tree.get(path) for path in answer.problems}
        if not was_cut_off:
            self.mishaps.reported |= {before.get(path) for path in answer.repaired}
        invisible = set() if sha256 else self.mishaps.misjoined - self.mishaps.reported
        self._keep_states(
            lambda state: invariants.audit_is_right(state, self.tree, answer.problems, invisible)
        )
        self._change_states(is_disturbed=bool(answer.problems))
        return "damage" if answer.problems else "repaired" if answer.repaired else "intact"

    def remove(self, previous, kill):
        halfway = [
            replace(s, is_kept_whole=False, is_half_removed=not previous) for s in self.states
        ]
        answer = self._run(
            lambda state, scene: states.remove(state, scene, previous),
            lambda: commands.run(commands.remove, self.folder, previous=previous, kill=kill),
            halfway=halfway if kill else [],
        )
        if answer.outcome == OK and not previous and not self.is_in_place:
            left = [path for path in self.tree if self.tree[path] not in self.mishaps.altered]
            assert not left, f"remove has left {left}"
            self.mishaps.own |= set(self.tree.values())
        return answer.outcome

    def hold(self):
        found, job = self._check(), ExitStack()
        try:
            job.enter_context(stagein.hold(self.folder, wait=0, **part_of(found)))
        except stagein.NotReady:
            assert not found, "check passes, but hold does not"
            return "NotReady"
        self.job = job
        assert found, "hold passes, but check does not"
        return "began"

    def release(self):
        if self.job:
            self.job.close()
        self.job = None
        return "ended"

    def staged_files(self):
        """Those that are still as they were staged."""
        staged = (state.staged.files.items() for state in self.states if state.staged)
        return sorted({path for files in staged for path, _ in files & self.tree.items()})

    def disturb(self):
        self._change_states(is_disturbed=True)

    def edited_in_place(self, is_unnoticed):
        """An edit of a source that lies in DEST. One that leaves size and mtime is like rot."""
        self.disturb()
        for path, content in files_in(self.folder).items() if is_unnoticed else ():
            for staged in (state.staged for state in self.states if state.staged):
                if staged.files.get(path, content) != content:
                    self.mishaps.rotten[content] = staged.files[path]

    def look(self):
        """Judges DEST by `check` and by its tree."""
        self.tree = files_in(self.folder)
        require(invariants.nothing_of_a_users_is_gone(self.tree, self.mishaps))
        if found := self._check():
            self._keep_states(lambda state: self._faults_if_ready(state.staged, found))
            self._change_states(is_cut_off=False)
            return "ready"
        fault = f"check fails with {found.problems}"
        self._keep_states(lambda state: [fault] if state.staged and not state.is_disturbed else [])
        return "not ready"

    def _check(self):
        """For whatever part is staged."""
        found = stagein.check(self.folder)
        return stagein.check(self.folder, **part) if (part := part_of(found)) else found

    def _faults_if_ready(self, version, found):
        if not version:
            yield "check passes, but nothing is staged"
            return
        if part_of(found) != version.part:
            yield f"check names the part {part_of(found)}, not {version.part}"
        if self.versions.get(found.version, version.files) != version.files:
            yield f"check names another version, {found.version}"
        inside = self.source.paths() if self.is_in_place else ()
        source_files = {str(path.relative_to(self.folder)) for path in inside}
        yield from invariants.tree_is_the_version(version, self.tree, self.mishaps, source_files)
        if found.path != str(self.folder):  # the view of a first part
            view = files_in(found.path)
            yield from invariants.tree_is_the_version(version, view, self.mishaps, source_files)
        yield from invariants.search_finds_only_the_tree(version, self.tree, self.folder)

    def _run(self, allowed, command, halfway=()):
        """Runs a command, and moves on to the states that `allowed` gives for its answer.

        `halfway` are further states in which the command may stop.
        """
        before, altered = files_in(self.folder), self.mishaps.altered
        scene = Scene(before, altered, bool(self.job), self.is_in_place, self.is_forced)
        outcomes = [pair for state in self.states for pair in allowed(state, scene)]
        source = self.source.on_disk()
        answer = command()
        self.tree = files_in(self.folder)

        assert self.source.on_disk() == source, "the source has changed"
        if self.job:
            self._keep_states(lambda s: invariants.hold_is_respected(s.staged, before, self.tree))
        if hasattr(answer, "displaced") and not self._may_be_cut_off:
            moved = answer.displaced
            require(invariants.moved_files_are_named(before, self.tree, self.mishaps, moved))

        if answer.outcome == KILLED:
            ahead = [*halfway, *(state for outcome, state in outcomes if outcome == OK)]
            after = self.states + [replace(s, is_disturbed=True, is_cut_off=True) for s in ahead]
        else:
            wanted = OK if answer.outcome == OK else REFUSED
            after = [state for outcome, state in outcomes if outcome == wanted]
            assert after, f"the model does not allow the answer {vars(answer)}"
            after += halfway if wanted == REFUSED else ()
        self.states = unique(after)
        return answer

    @property
    def _may_be_cut_off(self):
        return any(state.is_cut_off for state in self.states)

    def _name(self, name, version):
        """The same files are one version, and other files another."""
        if version.has_fitted_index:
            return
        assert self.versions.setdefault(name, version.files) == version.files, f"two are {name}"
        names = [name for name, files in self.versions.items() if files == version.files]
        assert len(names) == 1, f"the same files are the versions {names}"

    def _keep_states(self, faults_of):
        faults = [list(faults_of(state)) for state in self.states]
        assert not all(faults), "; or ".join(", ".join(each) for each in unique(faults))
        self.states = [state for state, found in zip(self.states, faults, strict=True) if not found]

    def _change_states(self, **changes):
        self.states = unique(replace(state, **changes) for state in self.states)


def require(faults):
    found = list(faults)
    assert not found, ", ".join(found)


def unique(values):
    seen = []
    for value in values:
        if value not in seen:
            seen.append(value)
    return seen


def part_of(found):
    part = {"only": "".join(found.only), "exclude": "".join(found.exclude), "split": found.split}
    return {name: value for name, value in part.items() if value}


def no_share(offer, options, items):
    return None


def share_of(offer, options, items):
    """Any division is right if the shares make up the whole, so `plan` is asked for it."""
    choice = offer.options | {name: options.get(name) for name in ("only", "exclude", "extract")}
    plans = {
        split: commands.run(commands.plan, offer.url, split=split, **choice)
        for split in ("0/2", "1/2")
    }
    if all("would leave a share empty" in plan.message for plan in plans.values()):
        return None
    assert all(plan.outcome == OK for plan in plans.values()), plans
    lost = {item.name for item in items}.difference(*(plan.items for plan in plans.values()))
    assert all(map(is_index, lost)), f"no share has {lost}"
    return [item for item in items if item.name in plans[options["split"]].items]
