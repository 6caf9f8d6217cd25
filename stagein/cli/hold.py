"""Wait until DEST is ready, then run a job. No update is published or pruned until it ends.

stagein becomes the job, so its signals and its exit code are the job's own. Reading DEST is enough.

examples:
  stagein hold /scratch/data/nemotron -- python train.py
  stagein hold /scratch/data/nemotron --wait 600 --expect 3f9c2a7b1d04 -- srun train.sh
"""

import argparse
import math
import os
import signal
from typing import NoReturn

from stagein.api import acquire_hold
from stagein.cli import check as check_command
from stagein.cli.command import Outcome
from stagein.destination.hold import keep_while_this_process_lives
from stagein.destination.layout import Destination
from stagein.errors import NotReady, UsageError

FAILED = check_command.FAILED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--wait S] [--expect VERSION] [--only GLOB] DEST -- CMD [ARG ...]"
    check_command.add_arguments(parser, wait=math.inf)


def run(args: argparse.Namespace) -> Outcome:
    if not args.job:
        raise UsageError("No job is given. Write it after `--`: stagein hold DEST -- CMD")
    try:
        hold, _ = acquire_hold(Destination.at(args.dest), args.wait, args.expect, args.only)
    except NotReady as error:
        return check_command.outcome_of(error.result)
    return _become(args.job, hold)


def _become(job: list[str], hold: int) -> NoReturn:
    keep_while_this_process_lives(hold)
    os.set_inheritable(hold, True)  # so that the job's children hold too
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these; the job must not
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(job[0], job)
    except OSError as error:
        raise UsageError(f"Cannot run {job[0]!r}: {error.strerror}. Check its name.") from None
