"""The model of DEST: for each command, the answers that the manual allows, and the states after.

Each function yields pairs of OK or REFUSED and a state. If it yields no REFUSED, the command must
succeed. After a kill, or where the manual leaves a choice, DEST may be in one of several states.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tests.model.commands import OK
from tests.model.folders import collide, matches
from tests.model.formats import Files, is_index
from tests.model.source import Offer, files_of

REFUSED = "refused"


@dataclass(frozen=True)
class Version:
    files: Files
    offer: Offer
    part: dict  # the `only`, `exclude` and `split` that `check` needs
    extract: str | None = None
    mutable: str | None = None
    is_first: bool = False

    @property
    def choice(self):
        """The options that say which files are staged, and in what form."""
        return self.part, self.extract, self.offer.options.get("no_manifest")

    @property
    def has_fitted_index(self):
        """A part's index may be written anew, and then does not count in the `version`."""
        return bool(self.part) and any(map(is_index, self.files))

    def is_right(self, path, content):
        if content == self.files[path]:
            return True
        if content and is_index(path) and self.has_fitted_index:
            return b"".join(content.split()) == b"".join(self.files[path].split())
        return False


@dataclass(frozen=True)
class State:
    staged: Version | None = None
    kept: Version | None = None  # for a rollback
    is_kept_whole: bool = False
    abandoned: Version | None = None  # by a rollback
    is_disturbed: bool = False  # so `check` may fail
    is_cut_off: bool = False  # by a kill, which the next command makes up for
    is_half_removed: bool = False  # the files that are left are stagein's, but no version


class Request(NamedTuple):
    """A sync, with what its options choose from the offer. None is a choice that is refused."""

    options: dict
    chosen: Version | None
    unnarrowed: Version | None  # without --only and --exclude
    first: Version | None
    expected: Files | None


class Scene(NamedTuple):
    """What a command finds, besides the state."""

    tree: Files
    altered: set[bytes]  # by users, or by rot
    is_held: bool
    is_in_place: bool
    is_forced: bool  # a --force has begun, whose work the next sync publishes

    def damage(self, version):
        return {path for path in version.files if not version.is_right(path, self.tree.get(path))}

    def in_the_way(self, state, version):
        """Someone else's files, where those of `version` belong. Under --mutable one may stand."""
        own = {path for path in version.files if matches(path, version.mutable)}
        own.update(state.staged.files if state.staged else ())
        return [
            path
            for path, content in self.tree.items()
            if path not in own and content != version.files.get(path)
            if content in self.altered or not is_index(path)
            if any(collide(path, wanted) for wanted in version.files)
        ]


def select(offer, options, share_of):
    """The version that the options choose, or None. `share_of` names the items of a --split."""
    only, exclude, extract = map(options.get, ("only", "exclude", "extract"))
    everything = offer.items(extract)
    items = [i for i in everything if (not only or i.is_named(only)) and not i.is_named(exclude)]
    if not items or (extract and (everything == offer.items() or offer.is_staged)):
        return None
    part = {k: options[k] for k in ("only", "exclude") if k in options and items != everything}
    if "split" in options:
        if not (share := share_of(offer, options, items)):
            return None
        items, part = share, part | {"split": options["split"]}
    return Version(files_of(items), offer, part, extract, options.get("mutable"))


def request_for(offer, options, share_of):
    chosen = select(offer, options, share_of)
    wider = {k: v for k, v in options.items() if k not in ("only", "exclude")}
    unnarrowed, first = chosen if wider == options else select(offer, wider, share_of), None
    if chosen and "first" in options:
        named = [i for i in offer.items(chosen.extract) if i.is_named(options["first"])]
        early = files_of(i for i in named if i.files.keys() <= chosen.files.keys())
        part = chosen.part | {"only": options["first"]}
        first = replace(chosen, files=early, part=part, is_first=True) if early else None
        if not named or not all(i.is_named(options.get("only", "*")) for i in named):
            chosen = None
    return Request(options, chosen, unnarrowed, first, None)


def sync(state, scene, request):
    options, chosen, staged = request.options, request.chosen, state.staged
    if not chosen:
        yield REFUSED, state
        if "split" in options and request.unnarrowed and _would_narrow(state, request):
            yield from _keep_whole(state, scene, request)
        return
    if chosen.offer.misordered:
        yield REFUSED, state
    if scene.is_in_place and options.keys() & {"only", "exclude", "extract", "first"}:
        yield REFUSED, state
    if state.is_half_removed:
        yield from _publish(state, scene, request, chosen)
    if not staged and request.first:
        unpinned = request._replace(expected=None)  # --expect names the whole
        for outcome, after in _publish(state, scene, unpinned, request.first):
            if outcome == OK:
                yield from _publish(after, scene, request, chosen)

    if _would_narrow(state, request) and chosen.part != staged.part:
        yield from _keep_whole(state, scene, request)
    else:
        yield from _update(state, scene, request, chosen)


def _would_narrow(state, request):
    share = {name: value for name, value in request.options.items() if name == "split"}
    return state.staged and state.staged.part == share and not request.options.get("replace")


def _keep_whole(state, scene, request):
    """--only and --exclude do not narrow a whole DEST, and never mix two versions."""
    staged, whole = state.staged, request.unnarrowed
    if whole:
        yield from _update(state, scene, request, whole)
    if not whole or (whole.offer, whole.extract) != (staged.offer, staged.extract):
        yield REFUSED, state
        if staged.part or request.chosen.files.items() <= staged.files.items():
            yield from _stay(state, request)


def _update(state, scene, request, version):
    """Another data set needs --replace, and what a rollback has left needs --expect."""
    staged, left, offer = state.staged, state.abandoned, version.offer
    is_unasked = staged and staged.offer.url != offer.url and not request.options.get("replace")
    if is_unasked and staged.files.keys().isdisjoint(version.files):
        yield REFUSED, state
        if staged.offer.paths.isdisjoint(offer.paths):
            return
    is_pinned = left and request.expected in (left.files, version.files)
    if left and not is_pinned and _has_nothing_newer(left, version):
        yield from _stay(state, request)
        if version.choice != staged.choice or state.is_disturbed or scene.damage(staged):
            yield REFUSED, state
        # If the source never changed, the rollback only undid a choice of options.
        is_bad_edition = left.offer.files == offer.files != staged.offer.files
        is_held_back = is_bad_edition and offer.url == left.offer.url
        if version.files == left.files or (is_held_back and version.files != staged.files):
            return
    yield from _publish(state, scene, request, version)


def _has_nothing_newer(left, version):
    """Where a part was left, only that part counts. Other options cannot see past equal sizes."""
    offered = files_of(version.offer.items(left.extract))
    is_part_unchanged = left.part and left.files.items() <= offered.items()
    looks_alike = version.choice != left.choice and _sizes(version.offer) == _sizes(left.offer)
    return is_part_unchanged or looks_alike or left.files in (offered, version.files)


def _sizes(offer):
    return {path: len(content) for path, content in offer.files.items()}


def _stay(state, request):
    yield OK if request.expected in (None, state.staged.files) else REFUSED, state


def _publish(state, scene, request, version):
    options, staged = request.options, state.staged
    is_part_in_place = scene.is_in_place and version.part and not version.is_first
    if is_part_in_place or request.expected not in (None, version.files):
        yield REFUSED, state
        return
    if request.expected and version.has_fitted_index:
        yield REFUSED, state
    if scene.in_the_way(state, version) and not options.get("overwrite"):
        yield REFUSED, state
        if not state.is_cut_off:
            return
    is_same = staged and staged.files == version.files
    is_the_rest = staged and staged.is_first and staged.files.items() <= version.files.items()
    if scene.is_held:
        if version != staged or state.is_disturbed or scene.is_forced:
            yield REFUSED, state
        if not (is_same or is_the_rest):
            return
    if is_same:
        yield OK, replace(state, staged=version, is_half_removed=False)
    elif staged and options.get("keep_previous"):
        yield OK, State(version, staged, not (scene.damage(staged) or state.is_cut_off))
        if staged.is_first:  # that is no version to go back to
            yield OK, State(version)
    else:
        yield OK, State(version)


def rollback(state, scene, overwrite):
    kept, staged = state.kept, state.staged
    if state.is_cut_off and state.abandoned:
        yield OK, state
    if not kept or scene.is_held:
        yield REFUSED, state
        return
    is_whole = state.is_kept_whole and scene.damage(staged).isdisjoint(kept.files)
    is_blocked = scene.in_the_way(state, kept) and not overwrite
    if not is_whole or is_blocked or scene.is_in_place:
        yield REFUSED, state
    if not is_blocked or state.is_cut_off:
        yield OK, State(kept, abandoned=staged)


def audit(state, scene, offers):
    """With `offers`, which is what each SOURCE holds now, it repairs. A repair never updates."""
    staged = state.staged
    if not staged or state.is_cut_off or state.is_half_removed:
        yield REFUSED, state
    if not staged:
        return
    state = replace(state, is_disturbed=state.is_disturbed or bool(scene.damage(staged)))
    if offers and state.is_disturbed:
        is_blocked = scene.is_held or scene.is_in_place or scene.in_the_way(state, staged)
        if is_blocked or staged.offer not in offers or staged.offer.misordered:
            yield REFUSED, state
        elif not state.is_cut_off:
            state = replace(state, is_disturbed=False)
    yield OK, state


def remove(state, scene, previous):
    if scene.is_held:
        yield REFUSED, state
    if previous:
        yield OK, replace(state, kept=None)
    elif not scene.is_held:
        yield OK, State()
