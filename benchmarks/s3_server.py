"""A real S3 server on loopback, with keys of its own. The tests use it too."""

import json
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

BUCKET = "models"
MISSING = "SeaweedFS's `weed` is neither on PATH nor in .tools/bin; `make tools` installs it"
_START_S = 90
_PORT_FLAGS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    key: str
    secret: str
    region: str = "us-east-1"

    @property
    def environment(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": self.region,
        }

    def client(self, url: str = f"s3://{BUCKET}") -> S3Store:
        """For what a user would do with the bucket by hand."""
        return S3Store.from_url(
            url,
            endpoint=self.endpoint,
            access_key_id=self.key,
            secret_access_key=self.secret,
            region=self.region,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def find_weed() -> str | None:
    return shutil.which("weed") or shutil.which("weed", path=Path(__file__).resolve().parents[1] / ".tools" / "bin")


@contextmanager
def seaweedfs(weed: str, home: Path) -> Iterator[S3Server]:
    """Keeps its files in `home`, and has the bucket `BUCKET`."""
    ports = dict(zip(_PORT_FLAGS, free_ports(len(_PORT_FLAGS)), strict=True))
    server = S3Server(f"http://127.0.0.1:{ports['-s3.port']}", "test", secrets.token_hex(16))
    identity = {
        "name": "test",
        "credentials": [{"accessKey": server.key, "secretKey": server.secret}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *(weed, f"-logdir={home}", "server", f"-dir={home}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256"),
        *("-volume.max=32", "-volume.minFreeSpace=0", "-filer", f"-filer.localSocket={home / 'f.sock'}"),
        *("-s3", "-s3.ip.bind=127.0.0.1", f"-s3.config={home / 's3.json'}", f"-s3.localSocket={home / 's.sock'}"),
        *("-s3.port.iceberg=0", *(f"{flag}={port}" for flag, port in ports.items())),
    ]
    with (home / "output.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=home, stdout=log, stderr=log)
    try:
        _wait_until_writable(server, process, home / "output.log")
        yield server
    finally:
        process.kill()
        process.wait()
        for flag, port in ports.items():  # no flag moves these sockets
            Path(f"/tmp/seaweedfs-{flag[1:].partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def _wait_until_writable(server: S3Server, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _START_S
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.client().put("ready", b"x")  # an administrator's first write creates the bucket
            server.client().put("ready", bytes(2**20))  # the next one waits for the master's start-up grace of 15 s
        except (BaseError, OSError):
            time.sleep(0.1)
        else:
            return
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
