"""Give this Slurm node the feature stagein-NAME for each data set of CONFIG that is ready, and take
it from those that are not. Other features stay. Run it as root, from Slurm's HealthCheckProgram.

examples:
  stagein features /etc/stagein/node.toml
  sbatch --constraint=stagein-nemotron train.sbatch python train.py
"""

import argparse
import os
import socket

from stagein.cli.command import Outcome
from stagein.fleet.config import load_config
from stagein.fleet.status import read_status
from stagein.node.slurm import set_features


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="the config of `stagein node`")
    parser.add_argument(
        "--node",
        metavar="NAME",
        help="this node in Slurm (default: $SLURMD_NODENAME, or the short host name)",
    )


def run(args: argparse.Namespace) -> Outcome:
    node = args.node or os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    datasets = load_config(args.config, node).datasets
    change = set_features(node, [name for name, one in datasets.items() if read_status(one).ready])
    lines = [f"{node} has {', '.join(change.features) or 'no data set ready'}."]
    news = {"Added": change.added, "Removed": change.removed, "Released jobs": change.released_jobs}
    lines += [f"{label}: {', '.join(names)}." for label, names in news.items() if names]
    return Outcome("\n".join(lines), {"node": node, **change._asdict()})
