import subprocess
import sys

import pytest

from tests.support.trees import CHECKOUT


@pytest.mark.slow
def test_dest_is_always_as_the_model_says():
    """In a process of its own, since pytest's has threads that a fork would lose.

    `make soak` runs more steps, and shrinks a failure to a few.
    """
    options = ["--steps=1500", "--seed=1", "--processes=1", "--no-shrink"]
    command = [sys.executable, "-m", "tests.model", *options]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)
    print(result.stdout)
    assert result.returncode == 0, result.stderr or "The steps that failed are printed below."
