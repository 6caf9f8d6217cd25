"""Make this machine a node: stage the data sets of CONFIG now, then on their schedules, and
whenever the Prefect server at PREFECT_API_URL asks. It runs until it is stopped, and follows
changes of CONFIG.

examples:
  stagein node /etc/stagein/node.toml
  stagein node node.toml --node gpu-017
  stagein node node.toml --check

a config:
  root = "/scratch/data"              # a data set goes to root/NAME, unless it has a dest
  [datasets.nemotron]
  source = "s3://corpora/nemotron"
  cron = "0 3 * * *"                  # every option of sync is a key here too
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from stagein.cli.command import Outcome
from stagein.fleet.config import Config, load_config
from stagein.flows.launch.settings import configured_server
from stagein.node.reloading import ConfigWatcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a TOML file that names the data sets")
    parser.add_argument("--node", metavar="NAME", help="this node (default: the host name)")
    parser.add_argument("--share-url", metavar="URL", help="where peers reach this node")
    parser.add_argument("--check", action="store_true", help="read the config, show it, and end")


def run(args: argparse.Namespace) -> Outcome:
    load = partial(load_config, args.config, args.node, args.share_url)
    watcher = ConfigWatcher(Path(args.config).expanduser(), load)
    config = watcher.first
    datasets = _datasets(config)
    fields = {
        "node": config.node,
        "datasets": datasets,
        "share": config.share and config.share.listen,
        "share_url": config.share and config.share.url,
        "metrics": config.metrics,
    }
    if args.check:
        lines = [
            "  {name}: {source} -> {dest}, {when}".format(when=_when(d), **d) for d in datasets
        ]
        if share := config.share:
            lines.append(f"It serves its peers at {share.url or share.listen}.")
        if config.metrics:
            lines.append(f"It serves metrics at {config.metrics}.")
        return Outcome("\n".join([f"Node {config.node} stages:", *lines]), fields)
    has_server = bool(configured_server())
    from stagein.node.loop import Node  # only now can Prefect be imported

    Node(config, has_server, watcher).serve()
    return Outcome(f"Node {config.node} has stopped.", fields)


def _datasets(config: Config) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "source": dataset.job.shown_source,
            "dest": str(dataset.job.destination.root),
            "cron": dataset.schedule.cron if dataset.schedule else None,
            "audit_cron": dataset.audit_schedule.cron if dataset.audit_schedule else None,
            "on_demand": dataset.on_demand,
        }
        for name, dataset in config.datasets.items()
    ]


def _when(dataset: dict[str, Any]) -> str:
    synced = f"at {dataset['cron']}" if dataset["cron"] else "with no schedule"
    audited = f", audited at {dataset['audit_cron']}" if dataset["audit_cron"] else ""
    return "on demand, " * bool(dataset["on_demand"]) + synced + audited
