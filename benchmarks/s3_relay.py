"""Counts a replica's calls to a plain-HTTP store, on the wire. Bytes pass unchanged, so signatures still hold."""

import re
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

_REQUEST_LINE = re.compile(rb"([A-Z]+) (\S+) HTTP/1\.1\r\n")  # a replica sends no bodies that could look like one


@contextmanager
def counting_relay(endpoint: str) -> Iterator[tuple[str, list[str]]]:
    """Yields the endpoint to use instead, and a list that gains `LIST`, `GET` or `HEAD` with each call."""
    store, calls = urlsplit(endpoint), list[str]()

    class Relay(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(OSError), socket.create_connection((store.hostname, store.port or 80)) as upstream:
                upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_copy, args=(upstream, self.connection), daemon=True).start()
                for line in self.rfile:
                    if found := _REQUEST_LINE.fullmatch(line):
                        calls.append("LIST" if b"list-type=" in found[2] else found[1].decode())
                    upstream.sendall(line)
                upstream.shutdown(socket.SHUT_RDWR)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}", calls
        finally:
            relay.shutdown()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(2**20):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)
