"""Reach the nodes that have registered at PREFECT_API_URL, and show node by data set.

  sync     bring them up to date            rollback  bring back the version that they kept
  audit    read every byte on them again    remove    delete a data set, until a sync names it
  status   show what they last reported     forget    drop nodes that are gone for good
  serve    offer sync, audit and status in the Prefect UI

A node that is offline or fails holds up no other. It is named, and the exit code is 1.

examples:
  stagein fleet status --report fleet.html
  stagein fleet sync --dataset nemotron --canary 2
  stagein fleet audit --node gpu-017 --node gpu-018 --repair
  stagein fleet rollback --dataset nemotron --all-nodes --from 3f9c2a7b1d04
  stagein fleet remove --dataset nemotron --node gpu-017 --dry-run
  stagein fleet forget --node gpu-017
"""

import argparse
import re
from pathlib import Path

from stagein.auditing.report import require_writable
from stagein.cli.command import Outcome, seconds_argument
from stagein.errors import StageinError, UsageError
from stagein.fleet.request import (
    AT_A_TIME,
    FLAGS,
    GUARDED,
    OFFLINE_AFTER_SECONDS,
    Action,
    FleetRequest,
)
from stagein.flows.launch.settings import configured_server
from stagein.units import counted

FAILED: dict[str, object] = {"nodes": []}
_ACTIONS: dict[str, Action] = {
    "sync": "stage",
    "audit": "audit",
    "rollback": "rollback",
    "remove": "remove",
}
_SWITCHES = {switch: text for flags in FLAGS.values() for switch, text in flags.items()} | {
    "dry_run": "Show what would be done, and change nothing.",
    "all_nodes": "Every node, in place of --node.",
    "yes": "Go on with --all-nodes.",
}
_VERBS_OF = {
    switch: [verb for verb, action in _ACTIONS.items() if switch in FLAGS[action]]
    for switch in _SWITCHES
} | {
    "all_nodes": ["rollback", "remove"],
    "yes": ["remove"],
    "canary": ["sync"],
    "from": ["rollback"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("verb", choices=(*_ACTIONS, "status", "serve", "forget"))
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
    add = parser.add_argument_group("options of some verbs").add_argument
    add(
        "--canary",
        type=int,
        metavar="N",
        help="sync: N nodes first, and on only if they are ready.",
    )
    add("--from", metavar="VERSION", help="rollback: Only the nodes that hold this version.")
    for switch, purpose in _SWITCHES.items():
        verbs = ", ".join(_VERBS_OF[switch])
        add(_flag(switch), action="store_true", default=None, help=f"{verbs}: {purpose}")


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
    for option, verbs in _VERBS_OF.items():
        if getattr(args, option) is not None and args.verb not in verbs:
            named = " and ".join(f"`stagein fleet {verb}`" for verb in verbs)
            raise UsageError(f"{_flag(option)} is an option of {named} only.")
    if args.canary is not None and args.canary < 1:
        raise UsageError("--canary must be 1 or more.")
    if args.verb in GUARDED:
        _require_chosen(args)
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
        flags={switch: bool(getattr(args, switch)) for switch in FLAGS[asked]} if asked else {},
        at_a_time=args.at_a_time,
        timeout=args.timeout,
        offline_after=args.offline_after,
        canary=args.canary or 0,
        from_version=getattr(args, "from"),
    )


def _require_chosen(args: argparse.Namespace) -> None:
    """Leaving an option out never widens what is taken away."""
    if not args.dataset:
        raise UsageError(f"Name the data set for {args.verb}, with --dataset NAME.")
    if bool(args.node) == bool(args.all_nodes):
        raise UsageError(f"Choose the nodes for {args.verb}: either --node NAME or --all-nodes.")
    if args.verb == "remove" and args.all_nodes and not (args.yes or args.dry_run):
        raise UsageError(
            f"This deletes {', '.join(_names(args.dataset))} from every node. "
            "Add --dry-run to see that first, or --yes to go on."
        )
    version, others = getattr(args, "from"), _names(args.dataset)[1:]
    if version is not None and (others or not re.fullmatch("[0-9a-f]{4,}", version)):
        raise UsageError(
            "--from takes one data set's version, as `stagein fleet status` shows it, "
            "or its first 4 digits or more."
        )


def _names(given: list[str]) -> list[str]:
    """Commas separate names too. An empty name is kept, so that it never means all."""
    return [name.strip() for text in given for name in text.split(",")]


def _flag(switch: str) -> str:
    return f"--{switch.replace('_', '-')}"
