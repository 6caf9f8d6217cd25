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

from stagein.cli import check as check_command
from stagein.cli.command import Outcome, Session
from stagein.destination.durable import disk_errors
from stagein.destination.hold import take_hold
from stagein.destination.hold_keeper import keep_while_this_process_lives
from stagein.destination.layout import Destination
from stagein.destination.readiness import Problem, Readiness, check
from stagein.errors import UsageError

FAILED = check_command.FAILED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--wait S] [--expect VERSION] [--only GLOB] DEST -- CMD [ARG ...]"
    check_command.add_arguments(parser, wait=math.inf)


def run(args: argparse.Namespace, session: Session) -> Outcome:
    if not args.job:
        raise UsageError("No job is given. Write it after `--`: stagein hold DEST -- CMD")
    destination = Destination.at(args.dest)
    for _ in check_command.tries(destination, args.wait, session):
        with disk_errors(f"Cannot hold {destination.root}"):
            hold = take_hold(destination)
        readiness = check(destination, args.only, args.expect)
        if hold is None:
            busy = [Problem(".", "an update is being published")]
            readiness = Readiness(readiness.receipt, readiness.problems or busy)
        elif readiness.problems:
            os.close(hold)
        else:
            _become(args.job, hold)
    return check_command.outcome_of(destination, readiness)


def _become(job: list[str], hold: int) -> NoReturn:
    keep_while_this_process_lives(hold)
    os.set_inheritable(hold, True)  # so that the job's children hold too
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these; the job must not
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(job[0], job)
    except OSError as error:
        raise UsageError(f"Cannot run {job[0]!r}: {error.strerror}. Check its name.") from None
