"""Running programs as the user nobody, who may be unable to enter the checkout, the venv or Python.

All of this needs root.
"""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support.command import require

NOBODY = 65534
# Root stays as the saved user, so that a thread can take its rights to files for the length of an
# import. All else that stagein does is bound by modes, and a job that it starts is plain nobody.
_STAGEIN = f"""
import builtins, contextlib, ctypes, importlib, os

setfsuid = ctypes.CDLL(None).setfsuid

@contextlib.contextmanager
def reading_as_root():
    before = setfsuid(0)
    try:
        yield
    finally:
        setfsuid(before)

builtins.__import__ = reading_as_root()(builtins.__import__)
importlib.import_module = reading_as_root()(importlib.import_module)
os.setgroups([]), os.setgid({NOBODY}), os.setresuid({NOBODY}, {NOBODY}, 0)

from stagein.cli.main import main
main()
"""


def as_nobody(*args: object, **options: Any) -> subprocess.Popen[str]:
    """Starts the command `stagein` with these arguments."""
    command = [sys.executable, "-P", "-c", _STAGEIN, *map(str, args)]
    return subprocess.Popen(command, text=True, **options)


def server_as_nobody() -> list[str]:
    """The words to put before a server that refuses to run as root. It keeps root's file rights."""
    user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    rights = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    return [require("setpriv"), *user, *rights, "--securebits=+no_setuid_fixup"]


@contextlib.contextmanager
def public_folder() -> Iterator[Path]:
    """A temporary folder that every user can enter, as they cannot pytest's, or perhaps $TMPDIR."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
