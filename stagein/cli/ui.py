"""Show the embedded server's runs in the Prefect UI, until Ctrl-C.

It prints the address and the password. With PREFECT_API_URL set, runs are on that server instead.

examples:
  stagein ui
"""

import argparse
import logging
import math
import sys
from contextlib import suppress

from stagein.cli.command import Outcome
from stagein.cli.display import say
from stagein.errors import Cancelled, NotReady
from stagein.flows.launch.embedded import ServerUnusable, await_start, embedded_server
from stagein.runtime.cancellation import sleep

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> Outcome:
    _log.info("Starting the embedded Prefect server. Ctrl-C stops it.")
    try:
        with embedded_server() as server:
            await_start(server)
            address = f"Open {server.url} and log in with {server.auth}"
            say(address, sys.stderr if args.json else sys.stdout)
            with suppress(Cancelled):
                sleep(math.inf)
    except ServerUnusable as why:
        raise NotReady(f"Cannot use the embedded Prefect server: {why}.") from None
    return Outcome("", {})
