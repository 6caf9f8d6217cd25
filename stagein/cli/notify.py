"""Have the Prefect server at PREFECT_API_URL post to a webhook, such as Slack's, when a data set
fails, is damaged or becomes ready on a node. Running it again replaces the earlier settings.

The webhook's URL is a secret, so it is read from STAGEIN_WEBHOOK_URL.

examples:
  STAGEIN_WEBHOOK_URL=https://hooks.slack.com/services/T0/B0/XXXX stagein notify
  stagein notify --on failed --on damaged --every 6h
  stagein notify --remove
"""

import argparse
import os
import re

from stagein.cli.command import Outcome, seconds_argument
from stagein.errors import UsageError
from stagein.flows.launch.settings import configured_server
from stagein.units import format_duration

_VARIABLE = "STAGEIN_WEBHOOK_URL"
_KINDS = ("failed", "damaged", "ready")
_LONGEST_PAUSE_SECONDS = 7 * 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--on", action="append", choices=_KINDS, help="only this event; repeatable")
    add(
        "--every",
        type=seconds_argument,
        default=3600,
        metavar="S",
        help="one message in this time for each data set and event, from all nodes (default: 1h)",
    )
    add("--remove", action="store_true", help="delete the automation and the stored URL")


def run(args: argparse.Namespace) -> Outcome:
    url = "" if args.remove else _webhook_url()
    if args.every > _LONGEST_PAUSE_SECONDS:
        raise UsageError("--every can be a week at most.")
    if not configured_server():  # only then can Prefect be imported
        raise UsageError("No Prefect server is set. Set PREFECT_API_URL to the one of the nodes.")
    from stagein.deployments import automation

    if args.remove:
        said = "is removed" if automation.remove() else "was not there"
        return Outcome(
            f"The automation {automation.NAME} {said}.", {"automation": None, "events": []}
        )
    kinds = [kind for kind in _KINDS if kind in (args.on or _KINDS)]
    automation.install(url, kinds, args.every)
    pace = f", once in {format_duration(args.every)} for each data set" * bool(args.every)
    return Outcome(
        f"The automation {automation.NAME} sends {', '.join(kinds)} to the webhook{pace}.",
        {"automation": automation.NAME, "events": kinds},
    )


def _webhook_url() -> str:
    url = os.environ.get(_VARIABLE, "").strip()
    if not re.fullmatch(r"(?i)https?://[^\s/?#]+\S*", url):
        fault = "is not an http:// or https:// URL" if url else "is not set"
        raise UsageError(f"{_VARIABLE} {fault}. Set it to the webhook's address.")
    return url
