"""A manifest's `created`, in one spelling, so that spellings of one instant name one version."""

import re
from datetime import UTC, datetime

_LOOSE = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T_,\s]+(\d\d?)[:.-](\d\d)(?:[:.-](\d\d)([.,]\d+)?)?)?"
    r"\s*(?:Z|UTC|GMT)?\s*([+-]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)


def instant(created: str) -> datetime | None:
    """None for text that is no date, such as a commit. A time with no zone is taken as UTC."""
    text = created.strip()
    if loose := _LOOSE.fullmatch(text):
        year, month, day, hour, minute, second = (int(part or 0) for part in loose.groups()[:6])
        text = f"{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}"
        text += (loose[7] or "") + (loose[8] or "")
    elif not re.fullmatch(r"\d{8}([T ]\d{4}.*)?", text):
        return None
    try:
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return None


def normalise(created: str) -> str:
    moment = instant(created)
    return str(moment) if moment else created.strip()


def is_unclear(created: str) -> bool:
    """Neither an instant, nor a revision or digest, which have no order."""
    return instant(created) is None and not re.fullmatch(r"(sha256:)?[0-9a-f]{7,64}", created)


def is_older(created: str, than: str) -> bool:
    first, second = instant(created), instant(than)
    return first is not None and second is not None and first < second
