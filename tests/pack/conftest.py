import pytest


@pytest.fixture(autouse=True)
def _own_log(tmp_path_factory, monkeypatch):
    """pytest reuses its folders' names, and an old log would claim what a test puts in OUT."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
