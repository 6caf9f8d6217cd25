"""Whether the user has named a Prefect server, found without importing Prefect if they have not."""

import os
import re
from pathlib import Path

# Any mention is enough to go and ask Prefect, which knows which of them counts.
_HINT = re.compile(
    rb"""prefect_api_url|tool\.prefect|^\s*active\s*=\s*["'](?!ephemeral)""",
    re.IGNORECASE | re.MULTILINE,
)


def configured_server() -> str | None:
    os.environ.setdefault("DO_NOT_TRACK", "1")  # Prefect reads it on import
    if not _may_be_configured():
        return None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def _may_be_configured() -> bool:
    if os.environ.get("PREFECT_API_URL") or os.environ.get("PREFECT_PROFILE"):
        return True
    home = os.environ.get("PREFECT_HOME") or "~/.prefect"
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or f"{home}/profiles.toml"
    files = (os.path.expanduser(profiles), ".env", "pyproject.toml")
    return os.path.exists("prefect.toml") or any(map(_holds_a_hint, files))


def _holds_a_hint(file: str) -> bool:
    try:
        return os.path.isfile(file) and bool(_HINT.search(Path(file).read_bytes()))
    except OSError:
        return False
