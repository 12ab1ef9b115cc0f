"""A loopback proxy in front of the tests' S3 server, which records requests and makes the store misbehave."""

import http.client
import http.server
import socket
import threading
from contextlib import contextmanager, suppress


class Exchange(http.server.BaseHTTPRequestHandler):
    """One request. The proxy's `fault` may answer it, with the methods here, and then returns True."""

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        with suppress(ConnectionError):
            if not self.server.fault(self):
                self.reply(*self.forward())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    @property
    def is_listing(self):
        return "list-type" in self.path

    def forward(self, method=None):
        connection = http.client.HTTPConnection(self.server.target, timeout=60)
        try:
            connection.request(method or self.command, self.path, self.body, dict(self.headers))
            response = connection.getresponse()
            return response.status, dict(response.getheaders()), response.read()
        finally:
            connection.close()

    def reply(self, status, headers, body):
        length = headers.get("Content-Length", 0) if self.command == "HEAD" else len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in ("transfer-encoding", "connection", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(body)
        return True

    def refuse(self, status, code):
        return self.reply(status, {}, f"<Error><Code>{code}</Code></Error>".encode())

    def hang_up(self):
        self.connection.shutdown(socket.SHUT_RDWR)
        return True

    def log_message(self, *_):
        pass


class Proxy(http.server.ThreadingHTTPServer):
    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.target, self.requests, self.fault = endpoint.removeprefix("http://"), [], lambda _: False


@contextmanager
def proxied(s3_server, monkeypatch):
    """Whatever opens the bucket from now on goes through it."""
    with Proxy(s3_server.endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        yield proxy
        proxy.shutdown()
