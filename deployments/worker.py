"""Each order runs in a process of its own, so that a node outlives whatever a run does, can end
it at any instant, and holds no memory between runs.

The node sends the order and a run's id; the worker sends a `Step` before and after each data set.
Any further message stops the worker, and so does the node's death.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from stagein.fleet.config import Config
from stagein.fleet.order import Order
from stagein.flows.node_work import Step, Work

STOP_WITHIN_SECONDS = 2.0


class Worker:
    def __init__(self, config: Config, order: Order, run_id: str | None) -> None:
        self._line, far_end = Pipe()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(far_end.fileno())],
                pass_fds=[far_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                start_new_session=True,
            )
        with suppress(OSError):  # not as arguments, since URLs may hold secrets
            self._line.send((config, order, run_id))

    def next_step(self, timeout: float) -> Step | None:
        """Raises EOFError once the worker has ended."""
        try:
            if self._line.poll(timeout):
                step: Step = self._line.recv()
                return step
        except OSError:
            raise EOFError from None
        return None

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self._line.send(None)

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._line.close()


def _work(line: Connection) -> None:
    os.set_inheritable(line.fileno(), False)
    config, order, run_id = line.recv()
    stop = threading.Event()

    def stop_when_told() -> None:
        with suppress(EOFError, OSError):
            line.recv()
        stop.set()
        time.sleep(STOP_WITHIN_SECONDS)
        os.killpg(0, signal.SIGKILL)  # its own session; its helpers end when it does

    def tell(step: Step) -> None:
        with suppress(OSError):
            line.send(step)

    threading.Thread(target=stop_when_told, daemon=True).start()
    logger = logging.getLogger("stagein")
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    work = Work(config, order, stop, tell)
    if run_id is None:
        work.carry_out()
    else:
        from stagein.flows.node import run_as_flow

        run_as_flow(work, run_id)


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])))
    os._exit(0)
