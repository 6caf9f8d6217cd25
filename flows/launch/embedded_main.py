"""The embedded server's process. It runs in its own folder, on a socket that it inherits."""

import fcntl
import gc
import os
import socket
import sys
from pathlib import Path

from stagein.runtime.threads import spawn

_CREATED = Path("database-created")


def _end_with_the_last_user() -> None:
    """Exits with the last command. Each leaves only once its runs are in the database."""
    with open("users.lock", "ab") as users:
        fcntl.flock(users, fcntl.LOCK_EX)
        # Locks go in no set order at exit, and a newcomer must not find this one still held.
        fcntl.flock(int(sys.argv[2]), fcntl.LOCK_UN)
        os._exit(0)


def main() -> None:
    spawn(_end_with_the_last_user)
    if not _CREATED.exists():  # a first start that was cut off leaves half of the tables
        for file in Path().glob("prefect.db*"):
            file.unlink()
    gc.disable()
    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                _CREATED.touch()

    app = create_app(final=True)
    gc.freeze()
    gc.enable()
    server = Server(uvicorn.Config(app, log_level="warning", access_log=False))
    server.run([socket.socket(fileno=int(sys.argv[1]))])


if __name__ == "__main__":
    main()
