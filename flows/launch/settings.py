"""Prefect's settings. Importing Prefect takes seconds, so this can also tell if that may pay."""

import gc
import os
import sys

from stagein.errors import UsageError


def may_have_server() -> bool:
    """False if there is no variable or file of Prefect's own that could name one."""
    home = os.environ.get("PREFECT_HOME") or "~/.prefect"
    profiles = os.environ.get("PREFECT_PROFILES_PATH") or f"{home}/profiles.toml"
    files = (os.path.expanduser(profiles), "prefect.toml", ".env")
    return bool(os.environ.get("PREFECT_API_URL")) or any(map(os.path.exists, files))


def configured_server() -> str | None:
    """The address of its API, by Prefect's settings. Telemetry is off unless the user says.

    It changes the whole process, so a library call must leave it to its child.
    """
    os.environ.setdefault("DO_NOT_TRACK", "1")
    if "prefect.context" not in sys.modules:
        _import_prefect()
    from prefect.settings import get_current_settings

    return get_current_settings().api.url or None


def _import_prefect() -> None:
    from pydantic import ValidationError

    gc.disable()  # a thousand modules, and no garbage, now or later
    try:
        import prefect.context  # noqa: F401
    except (ValueError, OSError) as error:
        fault = str(error).partition("\n")[0].rstrip(".")
        if isinstance(error, ValidationError):  # its own text repeats the value, maybe a secret
            fault = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
        raise UsageError(
            f"Prefect cannot read its settings: {fault}. "
            "Mend that variable or profile, or add --no-prefect."
        ) from None
    finally:
        gc.freeze()
        gc.enable()
