"""Wait until DEST is ready, then run a job. No update is published or pruned until it ends.

stagein becomes the job, so its signals and its exit code are the job's own. Reading DEST is enough.
The job finds the versions in STAGEIN_DATA_VERSION, and the folders to read in STAGEIN_DATA_PATH.

examples:
  stagein hold /scratch/data/nemotron -- python train.py
  stagein hold /scratch/data/nemotron --wait 600 --expect 3f9c2a7b1d04 -- srun train.sh
  stagein hold /scratch/data/nemotron /scratch/data/evals -- python train.py
"""

import argparse
import math
import os
import signal
from collections.abc import Sequence
from typing import NoReturn

from stagein.api import acquire_hold
from stagein.cli import check as check_command
from stagein.cli.command import Outcome
from stagein.destination.hold import keep_while_this_process_lives
from stagein.destination.holders import job_environment
from stagein.destination.last_use import record_use
from stagein.destination.layout import Destination
from stagein.errors import NotReady, UsageError
from stagein.runtime.cancellation import raise_if_cancelled
from stagein.units import counted

FAILED = check_command.FAILED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTION ...] DEST [DEST ...] -- CMD [ARG ...]"
    parser.add_argument("dests", metavar="DEST", nargs="+", help="a staged folder")
    parser.add_argument(
        "--expect",
        action="append",
        default=[],
        metavar="VERSION",
        help="the version that it must hold; one for each DEST, in their order",
    )
    check_command.add_options(parser, wait=math.inf)


def run(args: argparse.Namespace) -> Outcome:
    if not args.job:
        raise UsageError("No job is given. Write it after `--`: stagein hold DEST -- CMD")
    destinations = [Destination.at(dest) for dest in args.dests]
    wanted = list(zip(destinations, _expected(args.expect, len(destinations)), strict=True))
    try:
        hold, found = acquire_hold(wanted, **check_command.options_of(args))
    except NotReady as error:
        return check_command.outcome_of(error.result)
    os.environ.update(
        job_environment({str(one.dest): str(one.version) for one in found}),
        STAGEIN_DATA_VERSION=" ".join(str(one.version) for one in found),
        STAGEIN_DATA_PATH=os.pathsep.join(one.path for one in found),
    )
    return _become(args.job, hold, destinations)


def _expected(versions: Sequence[str], count: int) -> Sequence[str | None]:
    if count > 1 and len(versions) not in (0, count):
        raise UsageError(
            f"There are {count} folders, but {counted(len(versions), 'version')} to expect. "
            "Give one --expect for each, in their order."
        )
    return versions[-count:] or [None] * count


def _become(job: list[str], hold: int, held: Sequence[Destination]) -> NoReturn:
    keep_while_this_process_lives(hold, lambda: record_use(*held))
    os.set_inheritable(hold, True)  # so that the job's children hold too
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these; the job must not
        signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGINT, signal.SIGTERM):  # one that is only noted would be lost in exec
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    raise_if_cancelled()
    try:
        os.execvp(job[0], job)
    except OSError as error:
        raise UsageError(f"Cannot run {job[0]!r}: {error.strerror}. Check its name.") from None
