"""`python -m stagein.flows.history` shows the embedded server's runs in the Prefect UI."""

import signal
import sys
import threading

from stagein.errors import Cancelled
from stagein.flows.call import ServerUnusable
from stagein.flows.embedded import await_start, embedded_server


def main() -> None:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    print("Starting the embedded Prefect server.", file=sys.stderr)
    try:
        with embedded_server(stop) as server:
            await_start(server, stop)
            print(f"Open {server.url} and log in with {server.auth}", flush=True)
            print("Ctrl-C stops it.", file=sys.stderr)
            while not stop.wait(0.2):
                pass
    except ServerUnusable as why:
        sys.exit(f"stagein: Cannot use the embedded Prefect server: {why}.")
    except Cancelled:
        pass


if __name__ == "__main__":
    main()
