from tests.archive.conftest import dest, source  # noqa: F401
