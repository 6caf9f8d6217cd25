"""Reach the nodes that have registered at PREFECT_API_URL, and show node by data set.

  sync     bring them up to date            serve    offer the three in the Prefect UI
  audit    read every byte on them again    forget   remove nodes that are gone for good
  status   show what they last reported

A node that is offline or fails holds up no other. It is named, and the exit code is 1.

examples:
  stagein fleet status --report fleet.html
  stagein fleet sync --dataset nemotron --at-a-time 4
  stagein fleet audit --node gpu-017 --node gpu-018 --repair
  stagein fleet forget --node gpu-017
"""

import argparse
from pathlib import Path

from stagein.audit.report import require_writable
from stagein.cli.command import Outcome, seconds_argument
from stagein.errors import StageinError, UsageError
from stagein.fleet.request import AT_A_TIME, FLAGS, OFFLINE_AFTER_SECONDS, Action, FleetRequest
from stagein.launch.settings import configured_server
from stagein.units import counted

FAILED: dict[str, object] = {"nodes": []}
_ACTIONS: dict[str, Action] = {"sync": "stage", "audit": "audit"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("verb", choices=("sync", "audit", "status", "serve", "forget"))
    add("--node", action="append", default=[], metavar="NAME", help="only this node; repeatable")
    add("--dataset", action="append", default=[], metavar="NAME", help="likewise for data sets")
    add("--report", type=Path, metavar="FILE.html", help="also write the table as one HTML page")
    add(
        "--at-a-time",
        type=int,
        metavar="N",
        help=f"how many nodes work at once (default: {AT_A_TIME}, and for sync all that share)",
    )
    add("--timeout", type=seconds_argument, metavar="S", help="cancel a node's run after this long")
    add(
        "--offline-after",
        type=seconds_argument,
        default=OFFLINE_AFTER_SECONDS,
        metavar="S",
        help="a node that is silent for this long is offline (default: %(default).0f)",
    )
    for verb, action in _ACTIONS.items():
        group = parser.add_argument_group(f"options of {verb}")
        for switch, purpose in FLAGS[action].items():
            group.add_argument(_flag(switch), action="store_true", help=purpose)


def run(args: argparse.Namespace) -> Outcome:
    request = _request(args)
    configured_server()  # only then can Prefect be imported
    if args.verb == "serve":
        from stagein.deployments.fleet import serve_fleet

        serve_fleet(args.report)
        return Outcome("The fleet's deployments are no longer served.", FAILED)
    from stagein.fleet.report import as_text, write_html
    from stagein.fleet.rollout import forget, roll_out

    if args.verb == "forget":
        nodes = [{"node": name, "state": "forgotten"} for name in forget(request)]
        return Outcome(f"Forgot {counted(len(nodes), 'node')}.", {"nodes": nodes})
    overview = roll_out(request)
    error: StageinError | None = overview.error
    if args.report:
        try:
            write_html(overview, args.report)
        except StageinError as failure:  # what the nodes did is still worth showing
            error = failure
    return Outcome(as_text(overview), overview.as_json(), error)


def _request(args: argparse.Namespace) -> FleetRequest:
    for verb, action in _ACTIONS.items():
        for switch in FLAGS[action]:
            if getattr(args, switch) and verb != args.verb:
                raise UsageError(f"{_flag(switch)} is an option of `stagein fleet {verb}` only.")
    if args.at_a_time is not None and args.at_a_time < 1:
        raise UsageError("--at-a-time must be 1 or more.")
    if args.verb == "forget" and (not args.node or args.dataset):
        raise UsageError("Name whole nodes to forget: stagein fleet forget --node NAME")
    if args.verb == "serve" and (args.node or args.dataset):
        raise UsageError("Leave out --node and --dataset: each run in the UI chooses its own.")
    if args.report:
        require_writable(args.report)
    asked = _ACTIONS.get(args.verb)
    return FleetRequest(
        asked,
        nodes=_names(args.node),
        datasets=_names(args.dataset),
        flags={switch: getattr(args, switch) for switch in FLAGS[asked]} if asked else {},
        at_a_time=args.at_a_time,
        timeout=args.timeout,
        offline_after=args.offline_after,
    )


def _names(given: list[str]) -> list[str]:
    """Commas separate names too. An empty name is kept, so that it never means all."""
    return [name.strip() for text in given for name in text.split(",")]


def _flag(switch: str) -> str:
    return f"--{switch.replace('_', '-')}"
