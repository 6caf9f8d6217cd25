"""The entry point: chooses the command, and turns its outcome into output and an exit code."""

import argparse
import importlib
import json
import os
import signal
import sys
import threading
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import NoReturn

from stagein import __version__
from stagein.cli.command import Outcome
from stagein.cli.display import displaying, say
from stagein.errors import (
    Cancelled,
    DataError,
    DestinationError,
    ItemsFailed,
    SourceError,
    StageinError,
    UsageError,
)
from stagein.progress import progress_scope
from stagein.runtime.cancellation import cancel_scope
from stagein.runtime.ownership import own_this_process
from stagein.runtime.threads import spawn

# Only the chosen command's module is imported, so that `check` starts at once.
COMMANDS = {
    "sync": "stage a data set, or bring it up to date",
    "plan": "show what sync would do",
    "check": "is the data ready? No network, no hashing",
    "hold": "check, then run a job; no update is published until it ends",
    "list": "the data sets under a folder, and the disk that each takes",
    "remove": "delete what stagein wrote in a folder, and nothing else",
    "rollback": "bring back the version that --keep-previous has kept",
    "history": "the versions that a folder has held",
    "index": "index and catalog shards that are already here",
    "audit": "read every byte again, report, and repair",
    "pack": "write a folder as a source for other nodes",
    "manifest": "write a manifest for data where it lies",
    "share": "serve a staged folder to other nodes",
    "node": "make this machine a node of a fleet",
    "fleet": "sync, audit or look at many nodes",
    "notify": "send the nodes' failures and damage to a webhook, such as Slack's",
    "features": "give this Slurm node a feature for each data set that is ready",
    "ui": "show the embedded server's runs in the Prefect UI",
    "demo": "stage a small generated source, and show the result",
}
EXAMPLES = """examples:
  stagein demo
  stagein sync s3://corpora/nemotron /scratch/data/nemotron
  stagein check /scratch/data/nemotron && python train.py

exit codes:
  0  done, or ready                     3  the source is missing, denied or out of reach
  1  not ready, damaged, or held        4  the data does not match its manifest, or is unsafe
  2  bad arguments, config or manifest  5  the destination is full, unwritable or in the way
"""
_EXIT_CODES = ((UsageError, 2), (SourceError, 3), (DataError, 4), (DestinationError, 5))
_STOP_WITHIN_SECONDS = 4.0


def exit_code(error: StageinError | None) -> int:
    if error is None:
        return 0
    if isinstance(error, ItemsFailed):
        return max(map(exit_code, error.failures.values()))
    return next((code for kind, code in _EXIT_CODES if isinstance(error, kind)), 1)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if "://" in message or "?" in message:
            from stagein.sources import scrub

            message = scrub(message, *sys.argv[1:])
        raise UsageError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def _parser(chosen: str, module: ModuleType | None) -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        prog="stagein",
        description="Gets training data onto GPU nodes, whole and fast.",
        epilog=EXAMPLES,
        formatter_class=raw,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"stagein {__version__}")
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, formatter_class=raw, allow_abbrev=False)
        if module and name == chosen:
            command.description, _, examples = (module.__doc__ or "").partition("examples:")
            command.epilog = examples and f"examples:{examples}"
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


class _Interruption:
    """The first signal asks the run to stop. If it will not, the process ends all the same,
    which is safe at any instant."""

    def __init__(self, stop: threading.Event, as_json: bool, failed: dict[str, object]) -> None:
        self.number = 0
        self._stop, self._as_json, self._failed = stop, as_json, failed
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.number:
            self.number = number
            spawn(self._stop_in_time)

    def _stop_in_time(self) -> None:
        self._stop.set()
        threading.Event().wait(_STOP_WITHIN_SECONDS)
        _report(Outcome("", self._failed, Cancelled()), self._as_json)
        os._exit(128 + self.number)


_reported = threading.Lock()


def _report(outcome: Outcome, as_json: bool) -> None:
    if not _reported.acquire(blocking=False):
        return
    error = outcome.error
    if as_json:
        verdict = {"ok": error is None} | ({"error": str(error)} if error else {})
        say(json.dumps(verdict | outcome.fields), sys.stdout)
    elif outcome.summary:
        say(outcome.summary, sys.stdout)
    if error:
        say(f"stagein: {error}", sys.stderr)


def _run(arguments: Sequence[str]) -> int:
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    as_json = "--json" in own
    chosen = next((word for word in own if not word.startswith("-")), "")
    stop = threading.Event()
    failed: dict[str, object] = {}
    interruption = _Interruption(stop, as_json, failed)
    module = importlib.import_module(f"stagein.cli.{chosen}") if chosen in COMMANDS else None
    failed |= getattr(module, "FAILED", {})
    try:
        parsed = own if chosen == "hold" else arguments
        args = _parser(chosen, module).parse_args(parsed or ["--help"])
        args.job = list(arguments[len(parsed) + 1 :])
        assert module
        with cancel_scope(stop), progress_scope() as progress, displaying(progress):
            outcome: Outcome = module.run(args)
    except StageinError as error:
        outcome = Outcome("", failed, error)
    _report(outcome, as_json)
    if outcome.error and interruption.number:
        return 128 + interruption.number
    return exit_code(outcome.error)


def _open_closed_streams() -> None:
    """Or the next file to be opened, perhaps a lock, would get that stream's descriptor."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


def main() -> NoReturn:
    _open_closed_streams()
    own_this_process()
    code = _run(sys.argv[1:])
    # Every command has flushed and cleaned up. What is left is other libraries' shutdown, which
    # takes seconds, and minutes if a server has died.
    os._exit(code)
