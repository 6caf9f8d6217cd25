"""Names in a folder whose data is not there. A stage without them would be partial."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from stagein.errors import SourceError, bullets
from stagein.model import SourceObject
from stagein.paths import from_the_top, matches, plain_glob, printable
from stagein.sources.local import LOOP, NO_FILE, TO_NOTHING, UNREADABLE, Gap
from stagein.spool import Keys, Spool
from stagein.units import counted

NOT_PULLED = "absent, though its .dvc file is there"
_REMEDIES = {
    TO_NOTHING: "mend the links or run `git annex get`",
    NOT_PULLED: "run `dvc pull`",
    UNREADABLE: "grant the right to read",
    LOOP: "mend or remove the links",
    NO_FILE: "remove what is no file",
}


def dvc_gaps(files: Sequence[SourceObject]) -> Iterator[Gap]:
    """DVC leaves only `train.h5.dvc` where `train.h5` has not been pulled."""

    @cache
    def present() -> Keys:
        return Keys(path for stored in files for path in from_the_top(stored.name))

    for stored in files:
        if (
            stored.name.endswith(".dvc")
            and (name := stored.name.removesuffix(".dvc")) not in present()
        ):
            yield Gap(name, NOT_PULLED)


def is_excluded(gap: Gap, exclude: Sequence[str]) -> bool:
    """It may stand for a folder, and a pointer that is left out takes its data along."""
    forms = gap.name, f"{gap.name}.dvc" if gap.why == NOT_PULLED else f"{gap.name}/"
    return any(matches(form, exclude) for form in forms)


def require_none_wanted(
    place: str, gaps: Iterable[Gap], only: Sequence[str], exclude: Sequence[str]
) -> None:
    wanted = Spool(gap for gap in gaps if _may_match(gap, only) and not is_excluded(gap, exclude))
    if wanted:
        remedies = " and ".join(sorted({_REMEDIES[gap.why] for gap in wanted}))
        raise SourceError(
            f"{place} has no data for {counted(len(wanted), 'name')}, so the data set would be "
            f"partial. To get all of it, {remedies} there. To leave a name out, add "
            f"--exclude {shlex.quote(printable(wanted[0].name))} or the like. Nothing was changed:"
            + bullets(f"{printable(gap.name)} is {gap.why}" for gap in wanted)
        )


def _may_match(gap: Gap, only: Sequence[str]) -> bool:
    """Whether --only asks for it, or for something that may lie in it."""
    if not only or matches(gap.name, only):
        return True
    inside = f"{gap.name}/"
    starts = (re.split(r"[*?\[]", plain_glob(glob))[0] for glob in only)
    may_hide_any = gap.why == UNREADABLE
    return any(s.startswith(inside) or (may_hide_any and inside.startswith(s)) for s in starts)
