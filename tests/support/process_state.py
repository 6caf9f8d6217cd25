"""All that a library could change in the process that calls it."""

import asyncio
import contextlib
import gc
import locale
import logging
import multiprocessing
import os
import pickle
import random
import resource
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy
import psutil
import pyarrow


@contextlib.contextmanager
def noting_changes(changed: dict[str, str]) -> Iterator[None]:
    """Adds each setting that the block leaves different, with its old and new value."""
    before, threads = snapshot(), set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - threads:
        thread.join(2)  # one that has given its result may take a moment to end
    after = snapshot()
    for name in before.keys() | after.keys():
        if before.get(name) != after.get(name):
            changed[name] = f"{before.get(name)} became {after.get(name)}"


def snapshot() -> dict[str, Any]:
    os.umask(umask := os.umask(0))
    state = {
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signal mask": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        "logging": (logging.raiseExceptions, logging.root.manager.disable, logging.lastResort),
        "logging classes": (logging.getLoggerClass(), logging.getLogRecordFactory()),
        "warnings": (warnings.filters[:], warnings.showwarning),
        "hooks": (sys.excepthook, sys.unraisablehook, sys.displayhook, threading.excepthook),
        "streams": (sys.stdin, sys.stdout, sys.stderr),
        "sys.path": sys.path[:],
        "interpreter": (sys.getswitchinterval(), sys.getrecursionlimit()),
        "umask": umask,
        "cwd": os.getcwd(),
        "locale": locale.setlocale(locale.LC_ALL),
        "socket timeout": socket.getdefaulttimeout(),
        "random": hash(random.getstate()),
        "numpy.random": hash(pickle.dumps(numpy.random.get_state())),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "asyncio policy": asyncio.get_event_loop_policy(),
        "pyarrow threads": (pyarrow.cpu_count(), pyarrow.io_thread_count()),
        "pyarrow memory": pyarrow.default_memory_pool().backend_name,
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "children": psutil.Process().children(),
        "descriptors": sorted(os.listdir("/dev/fd")),
    }
    if "prefect.context" in sys.modules:
        state["Prefect's settings"] = sys.modules["prefect.settings"].get_current_settings()
    limits = [name for name in dir(resource) if name.startswith("RLIMIT_")]
    state |= {name: resource.getrlimit(getattr(resource, name)) for name in limits}
    state |= {f"${name}": value for name, value in os.environ.items()}
    state |= {number.name: signal.getsignal(number) for number in signal.Signals}
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger) and any(setup := _setup_of(logger)):
            state[f"logger {logger.name}"] = setup
    return state


def _setup_of(logger: logging.Logger) -> tuple[object, ...]:
    """All false for a logger that nobody has set up."""
    handlers = [
        (handler, handler.level, handler.filters[:], getattr(handler, "stream", None))
        for handler in logger.handlers
        if not isinstance(handler, logging.NullHandler)
    ]
    return logger.level, handlers, logger.filters[:], logger.disabled, not logger.propagate
