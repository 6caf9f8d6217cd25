"""Stand-in nodes: the real connection and tracker of each, in threads, with no data behind them.

    python -m benchmarks.fleet.stand_ins COUNT SIZE

All register and idle. Then all ask for parents at once, and the result is printed as JSON. They go
on until standard input closes.
"""

import json
import math
import os
import sys
import time
from collections import Counter

from stagein.fleet.client import FleetClient
from stagein.fleet.config import Config, Dataset, Share
from stagein.fleet.offers import Offers
from stagein.fleet.status import READY, DatasetStatus
from stagein.fleet.tracker import PrefectTracker
from stagein.node.connection import ALERT_FOR_SECONDS, ServerConnection
from stagein.peers.tracker import Wanted
from stagein.runtime.cancellation import poll
from stagein.runtime.threads import parallel_map
from stagein.staging.job import Job

DATASET = "data"


def start(number: int) -> PrefectTracker:
    node, url = f"stand-in-{number}", f"http://127.0.0.1:1/{number}"
    dataset = Dataset(DATASET, Job("/nowhere/source", "/nowhere/dest"))
    connection = ServerConnection(Config(node, {DATASET: dataset}, share=Share("127.0.0.1:1")))
    status = DatasetStatus(DATASET, READY, "0" * 12, checked_at=int(time.time()))
    connection.report([status], valid_until=math.inf)
    connection.start(120)
    if not any(connection.is_up for _ in poll(1, 120)):
        raise SystemExit(f"{node} could not register")
    return PrefectTracker(Offers(FleetClient(), node, url), DATASET)


def main(count: int, size: int) -> None:
    trackers = list(parallel_map(start, range(count), 4))
    time.sleep(ALERT_FOR_SECONDS)

    def first_parent(tracker: PrefectTracker) -> str | None:
        return next(iter(tracker.join(Wanted("version"), size, False).parents()), None)

    began = time.monotonic()
    children = Counter(parallel_map(first_parent, trackers, count))
    result = {"seconds": time.monotonic() - began, "at_origin": children.pop(None, 0)}
    print(json.dumps(result | {"most_children": max(children.values(), default=0)}), flush=True)
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
