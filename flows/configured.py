"""Whether the user has named a Prefect server, found without importing Prefect if they have not."""

import gc
import os
import re
import sys
from pathlib import Path

from stagein.errors import UsageError

# Any mention is enough to go and ask Prefect, which knows which of them counts.
_HINT = re.compile(rb"""(?im)prefect_api_url|tool\.prefect|^\s*active\s*=\s*["'](?!ephemeral)""")


def configured_server() -> str | None:
    """The address of its API."""
    if not _may_be_configured():
        return None
    import_prefect()
    from prefect.settings import get_current_settings

    return get_current_settings().api.url or None


def import_prefect() -> None:
    """With telemetry off, and with one message for a setting that Prefect refuses."""
    os.environ.setdefault("DO_NOT_TRACK", "1")
    if "prefect.context" in sys.modules:
        return
    was_collecting = gc.isenabled()
    gc.disable()  # a thousand modules, and no garbage, now or later
    try:
        import prefect.context  # noqa: F401
    except (ValueError, OSError) as error:
        raise UsageError(
            f"Prefect cannot read its settings: {_fault_in(error)}. "
            "Mend that variable or profile, or add --no-prefect."
        ) from None
    finally:
        gc.freeze()
        if was_collecting:
            gc.enable()


def _fault_in(error: Exception) -> str:
    """Pydantic's own message repeats the value, which may be a secret."""
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    return str(error).partition("\n")[0].rstrip(".")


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
