"""A manifest's `created`: the spelling that receipts store, and which of two is the older."""

import hashlib
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

_ISO_LIKE = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T_,\s]+(\d\d?)[:.-](\d\d)(?:[:.-](\d\d)([.,]\d+)?)?)?"
    r"\s*(?:Z|UTC|GMT)?\s*([+-]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_REVISION = re.compile(r"sha256:[0-9a-f]+|[0-9a-f]{40,64}|(?!\d+$)[0-9a-f]{7,64}")
# By their length, since strptime would also find one in the ten digits of `date +%s`.
_COMPACT = {12: ["%Y%m%d%H%M"], 14: ["%Y%m%d%H%M%S"], 15: ["%Y%m%d-%H%M%S", "%Y%m%d_%H%M%S"]}
_SETTINGS = {
    "PARSERS": ["timestamp", "absolute-time"],
    "STRICT_PARSING": True,
    "TIMEZONE": "UTC",
    "RETURN_AS_TIMEZONE_AWARE": False,
}
_LONGEST_DATE = 100
_log = logging.getLogger(__name__)


def normalise(created: str) -> str:
    """One spelling for ISO-like times, in UTC. Any other text stays as it is.

    Receipts store the result and compare it as text, so it must never change.
    """
    text = created.strip()
    if iso := _ISO_LIKE.fullmatch(text):
        year, month, day, hour, minute, second = (int(part or 0) for part in iso.groups()[:6])
        text = f"{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}"
        text += (iso[7] or "") + (iso[8] or "")
    with suppress(ValueError, OverflowError):
        if iso or re.fullmatch(r"\d{8}([T ]\d{4}.*)?", text):
            moment = datetime.fromisoformat(text)
            return str(moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment)
    return created.strip()


def sha256_of_text(pieces: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece.encode())
    return digest.hexdigest()


def created_from(text: Iterable[str]) -> str:
    """Stands in for `created`: a digest of a text that says what the source holds."""
    return f"sha256:{sha256_of_text(text)[:16]}"


def is_unclear(created: str) -> bool:
    """Whether it is neither a time, nor a revision or digest, which have no order."""
    return not (_REVISION.fullmatch(created) or _instants(created))


def is_older(created: str, than: str) -> bool:
    """Whether it is surely older. Warns if neither is unclear, and still they have no order."""
    if any(text.startswith("sha256:") for text in (created, than)):  # a folder or a list
        return False
    new, staged = _instants(created), _instants(than)
    answers = set(map(datetime.__lt__, new, staged))
    if len(answers) != 1 and (new or staged) and not (is_unclear(created) or is_unclear(than)):
        _log.warning(
            "Cannot tell whether this manifest, created %s, is older than the staged one, "
            "created %s: %s. Write `created` like 2026-09-18 11:10:37.",
            created,
            than,
            "the day or the month may come first" if answers else "only one of them is a time",
        )
    return answers == {True}


def _instants(created: str) -> list[datetime]:
    """In UTC, with the month and then the day read first. Empty for text that is no date."""
    if _REVISION.fullmatch(created) or len(created) > _LONGEST_DATE:
        return []
    import dateparser  # slow, and an idle sync compares no dates

    instants = []
    for order in ("YMD", "YMD") if created[:4].isdigit() else ("MDY", "DMY"):
        settings = _SETTINGS | {"DATE_ORDER": order}
        with suppress(OverflowError):
            formats = _COMPACT.get(len(created))
            instants.append(dateparser.parse(created, formats, ["en"], settings=settings))
    return instants if all(instants) else []
