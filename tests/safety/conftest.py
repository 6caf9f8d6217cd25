from tests.holds.conftest import start_job, start_sync  # noqa: F401
from tests.staging.conftest import dest, server, source, stack, sync  # noqa: F401
