"""Runs the command line in a forked process, which is quick to start and can be made to die."""

import contextlib
import importlib
import itertools
import json
import os
import signal
import sys
import tempfile
import time

from stagein.cli.main import main

PRELOADED = (
    "cli.sync",
    "cli.audit",
    "cli.remove",
    "destination.rollback",
    "shards.indexes",
    "parquet",
)
_CHANGING = {
    f"os.{name}"
    for name in ("rename", "remove", "rmdir", "mkdir", "link", "symlink", "truncate", "chmod")
} | {"os.utime"}


def preload():
    for name in PRELOADED:
        importlib.import_module(f"stagein.{name}")


def _die_before_change(number):
    changes = itertools.count(1)

    def count():
        if next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_event(event, args):
        writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in _CHANGING:
            count()

    def counted(call):
        return lambda *args: (count(), call(*args))[1]

    sys.addaudithook(on_event)
    os.pwrite, os.fsync = counted(os.pwrite), counted(os.fsync)  # these raise no audit event


def run(*args, before_change=None, after_seconds=None):
    """The command's JSON, or None if it was killed before it ended. A function is a command too."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        pid = os.fork()
        if not pid:
            try:
                os.dup2(out.fileno(), 1)
                os.dup2(log.fileno(), 2)
                sys.argv = ["stagein", *map(str, args), "--json"]
                sys.argv += ["--no-prefect"] * (args[0] in ("sync", "audit"))
                if before_change:
                    _die_before_change(before_change)
                if callable(args[0]):
                    print(json.dumps({"ok": True, "result": args[0](*args[1:])}), flush=True)
                    os._exit(0)
                main()
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(99)
        if after_seconds is not None:
            time.sleep(after_seconds)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if code == -signal.SIGKILL:
            return None
        out.seek(0)
        log.seek(0)
        assert code == 0, f"{args} exited {code}\n{log.read()}"
        return json.load(out)
