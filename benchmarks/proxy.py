"""A link like an object store's: each request waits, and each connection has a top speed.

    python -m benchmarks.proxy PORT UPSTREAM_PORT

Both ports are on loopback. Bodies move by `splice`, which leaves the CPU to what is measured.
nginx's `limit_rate` will not do: it lets a request's first second through at once.
"""

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time

DELAY_SECONDS = 0.080
BYTES_A_SECOND = 25e6
PIECE_BYTES = 1 << 20
OVERSLEEP_SECONDS = 0.01
"""How much lost time a connection may make up, so that late wake-ups do not lower its speed."""


def forward_requests(client: socket.socket, upstream: socket.socket) -> None:
    while request := client.recv(1 << 16):
        if b"\r\n\r\n" in request:
            time.sleep(DELAY_SECONDS)
        upstream.sendall(request)


def forward_responses(upstream: socket.socket, client: socket.socket) -> None:
    outlet, inlet = os.pipe()
    try:
        with contextlib.suppress(PermissionError):  # past a user's quota, pipes stay small
            fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, PIECE_BYTES)
        due = 0.0
        while size := os.splice(upstream.fileno(), inlet, PIECE_BYTES):
            now = time.monotonic()
            due = max(due, now - OVERSLEEP_SECONDS) + size / BYTES_A_SECOND
            if due > now:
                time.sleep(due - now)
            while size:
                size -= os.splice(outlet, client.fileno(), size)
    finally:
        os.close(outlet)
        os.close(inlet)


def relay(client: socket.socket, upstream_port: int) -> None:
    def until_either_hangs_up(forward, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            forward(source, sink)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    with client, socket.create_connection(("127.0.0.1", upstream_port)) as upstream:
        requests = threading.Thread(
            target=until_either_hangs_up, args=(forward_requests, client, upstream), daemon=True
        )
        requests.start()
        until_either_hangs_up(forward_responses, upstream, client)
        requests.join()


def serve(port: int, upstream_port: int) -> None:
    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=relay, args=(client, upstream_port), daemon=True).start()


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
