"""Serve DEST to other machines, read-only, until stopped. Its URL works as SOURCE and as --from.

Both sides need the same secret in STAGEIN_SHARE_TOKEN. Only files that stagein staged are served.

examples:
  stagein share /scratch/data/nemotron --listen 0.0.0.0:7070
  stagein sync http://gpu-01:7070 /scratch/data/nemotron
"""

import argparse
import logging
import math
import re
import socket
import sys
from contextlib import suppress

from stagein.cli.command import Outcome, size_argument
from stagein.destination.activity import why_not_staged
from stagein.destination.layout import Destination
from stagein.errors import Cancelled, NotReady
from stagein.peers.server import ShareOptions, serving
from stagein.runtime.cancellation import sleep

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dest", metavar="DEST", help="a folder that stagein has staged, or is staging")
    add("--listen", required=True, metavar="HOST:PORT", help="such as 0.0.0.0:7070")
    add("--limit-rate", type=size_argument, metavar="SIZE", help="bytes a second, such as 200M")
    add(
        "--max-children",
        type=int,
        default=ShareOptions.max_children,
        metavar="N",
        help="how many may fetch at once; the others wait (default: %(default)s)",
    )
    add("--certificate", metavar="FILE", help="serve https with this PEM file")
    add("--key", metavar="FILE", help="the certificate's key, if it is not in that file")


def run(args: argparse.Namespace) -> Outcome:
    destination = Destination.at(args.dest)
    options = ShareOptions(
        args.listen, args.limit_rate, args.max_children, args.certificate, args.key
    )
    with serving({"": destination}, options) as url, suppress(Cancelled):
        if not destination.receipt.exists():
            why = why_not_staged(destination)
            if not destination.state.is_dir():
                raise NotReady(f"Cannot share {destination.root}: {why}")
            _log.warning("%s is not ready: %s", destination.root, why)
        shown = re.sub(r"//(0\.0\.0\.0|\[::]):", f"//{socket.gethostname()}:", url)
        print(f"Sharing {destination.root} at {shown}", file=sys.stderr, flush=True)
        sleep(math.inf)
    return Outcome("Stopped sharing.", {"url": shown})
