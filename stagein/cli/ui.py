"""Show the embedded server's runs in the Prefect UI, until Ctrl-C.

It prints the address and the password. With PREFECT_API_URL set, runs are on that server instead.

examples:
  stagein ui
"""

import argparse
import logging
import sys

from stagein.cli.command import Outcome, Session
from stagein.cli.display import say
from stagein.errors import NotReady
from stagein.flows.call import ServerUnusable
from stagein.flows.embedded import await_start, embedded_server

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace, session: Session) -> Outcome:
    _log.info("Starting the embedded Prefect server. Ctrl-C stops it.")
    try:
        with embedded_server(session.stop) as server:
            await_start(server, session.stop)
            address = f"Open {server.url} and log in with {server.auth}"
            say(address, sys.stderr if args.json else sys.stdout)
            while not session.stop.wait(0.2):
                pass
    except ServerUnusable as why:
        raise NotReady(f"Cannot use the embedded Prefect server: {why}.") from None
    return Outcome("", {})
