import os
from contextlib import closing

import pytest

from stagein.runtime.processes import Processes


def test_a_child_that_dies_is_reported_and_replaced():
    with closing(Processes(1)) as pool:
        first = pool.submit(os.getpid).result()
        with pytest.raises(ChildProcessError, match="status 7"):
            pool.submit(os._exit, 7).result()
        assert pool.submit(os.getpid).result() not in (first, os.getpid())


def test_what_a_child_prints_or_asks_does_not_reach_the_pipes():
    with closing(Processes(1)) as pool:
        assert pool.submit(os.write, 1, b"Enter a code:").result() == 13
        assert pool.submit(os.read, 0, 1).result() == b""
